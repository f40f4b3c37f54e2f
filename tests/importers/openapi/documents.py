"""Builders of small OpenAPI documents."""

import json

from toolcrib import Suite

TEXT = {"type": "string"}


def build_parameter(name, location="query", schema=TEXT, **extra):
    return {"name": name, "in": location, "schema": schema, **extra}


def build_body(schema, media_type="application/json", **extra):
    return {"required": True, "content": {media_type: {"schema": schema, **extra}}}


def build_object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def build_ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def build_suite(directory, url, paths, schemas=None, version="3.0.3", **options):
    file = directory / "api.json"
    file.write_text(
        json.dumps({"openapi": version, "paths": paths, "components": {"schemas": schemas or {}}})
    )
    return Suite.from_openapi("s", file, base_url=url, **{"operations": "*"} | options)
