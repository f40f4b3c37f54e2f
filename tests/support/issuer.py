"""A token issuer on loopback that responds as Entra does.

with Issuer() as issuer, serve(app, env=issuer.get_environment()) as server:
    headers = {"Authorization": f"Bearer {issuer.issue_access_token(roles=['orders.write'])}"}
    issuer.sign_in_as(oid="bob", name="Bob", roles=["orders.approve"])  # For browsers and OAuth clients.
"""

import hashlib
import html
import json
import secrets
import threading
import time
from base64 import urlsafe_b64encode
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from toolcrib.config.settings import BASE_ROLE, Entra

TENANT = "11111111-1111-4111-8111-111111111111"
APP = "a2222222-2222-4222-8222-222222222222"
CLIENT = "c3333333-3333-4333-8333-333333333333"
USER = "44444444-4444-4444-8444-444444444444"


@cache
def get_private_key(key_index):
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


class Issuer:
    """In the claims that its methods take, None omits a claim."""

    def __init__(self):
        self.requests = []
        """The last path segment of each request."""
        self.exchanges = []
        """The form of each on-behalf-of request."""
        self.exchange_error = None
        self.is_down = False
        self.responses_enabled = threading.Event()
        """Clear it to block every response."""
        self.responses_enabled.set()
        self._key_indexes = [0]
        self._user_claims = {}
        self._authorization_codes = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/{TENANT}/v2.0"
        self.entra = Entra(
            tenant_id=TENANT,
            audiences=(f"api://{APP}",),
            allowed_clients=frozenset([CLIENT]),
            issuer=self.url,
        )

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.responses_enabled.set()
        self._server.shutdown()
        self._server.server_close()

    def get_environment(self):
        return {
            "TOOLCRIB_AUTH": "entra",
            "TOOLCRIB_TENANT_ID": TENANT,
            "TOOLCRIB_AUDIENCE": f"api://{APP}",
            "TOOLCRIB_ALLOWED_CLIENTS": CLIENT,
            "TOOLCRIB_ISSUER": self.url,
        }

    def issue_access_token(self, **claims):
        """A v2 token of a user with the base role, through the allowed client. `roles=None` has no role."""
        return self.sign_token({"azp": CLIENT, "scp": "user_impersonation", "roles": [BASE_ROLE], **claims})

    def issue_id_token(self, **claims):
        return self.sign_token({"nonce": "a-nonce", **claims})

    def sign_token(self, claims, *, key=None, kid=None):
        now = int(time.time())
        default_claims = {
            "iss": self.url,
            "aud": APP,
            "tid": TENANT,
            "oid": USER,
            "sub": "pairwise",
            "ver": "2.0",
            "name": "Test User",
            "iat": now,
            "nbf": now,
            "exp": now + 3600,
            "uti": secrets.token_hex(8),
        }
        claims = {name: value for name, value in (default_claims | claims).items() if value is not None}
        newest_index = self._key_indexes[-1]
        return jwt.encode(
            claims,
            jwt.Key.load(key or get_private_key(newest_index), "RS256"),
            "RS256",
            {"kid": kid or f"key-{newest_index}"},
        )

    def sign_in_as(self, **claims):
        """Set the claims of the user for subsequent sign-ins."""
        self._user_claims = claims

    def rotate_keys(self, *, withdraw=False):
        """Sign with a new key. With `withdraw`, stop publishing the older ones."""
        new_index = self._key_indexes[-1] + 1
        if withdraw:
            self._key_indexes = [new_index]
        else:
            self._key_indexes = [*self._key_indexes, new_index]

    def _handle_request(self, name, fields):
        self.requests.append(name)
        self.responses_enabled.wait(30)
        if self.is_down:
            return _build_json_response({}, 503)
        match name:
            case "openid-configuration":
                return _build_json_response(self._build_configuration())
            case "keys":
                return _build_json_response(
                    {"keys": [_build_jwk(key_index) for key_index in self._key_indexes]}
                )
            case "authorize":
                return self._authorize(fields)
            case "token":
                return self._exchange_token(fields) if "assertion" in fields else self._redeem_code(fields)
        return _build_json_response({}, 404)

    def _build_configuration(self):
        base = f"{self.origin}/{TENANT}"
        return {
            "issuer": self.url,
            "jwks_uri": f"{base}/discovery/v2.0/keys",
            "authorization_endpoint": f"{base}/oauth2/v2.0/authorize",
            "token_endpoint": f"{base}/oauth2/v2.0/token",
            "response_types_supported": ["code", "id_token"],
            "subject_types_supported": ["pairwise"],
            "id_token_signing_alg_values_supported": ["RS256"],
        }

    def _authorize(self, parameters):
        if parameters["response_type"] == "code":
            code = secrets.token_hex(8)
            self._authorization_codes[code] = parameters, self._user_claims
            query = urlencode({"code": code, "state": parameters["state"]})
            return 302, {"Location": f"{parameters['redirect_uri']}?{query}"}, ""
        token = self.issue_id_token(
            **{"aud": parameters["client_id"], "nonce": parameters["nonce"], **self._user_claims}
        )
        page = (
            f'<form method="post" action="{html.escape(parameters["redirect_uri"])}">'
            f'<input type="hidden" name="id_token" value="{token}">'
            f'<input type="hidden" name="state" value="{html.escape(parameters["state"])}">'
            "</form><script>document.forms[0].submit()</script>"
        )
        return 200, {"Content-Type": "text/html"}, page

    def _redeem_code(self, form):
        parameters, user_claims = self._authorization_codes.pop(form.get("code"), ({}, {}))
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        if parameters.get("code_challenge") != urlsafe_b64encode(digest).decode().rstrip("="):
            return _build_json_response({"error": "invalid_grant"}, 400)
        scopes = [scope.rpartition("/")[2] for scope in parameters.get("scope", "").split() if APP in scope]
        if not scopes:
            return _build_json_response({"error": "invalid_scope"}, 400)
        return _build_token_response(
            self.issue_access_token(
                **{"azp": parameters["client_id"], "scp": " ".join(scopes), **user_claims}
            )
        )

    def _exchange_token(self, form):
        self.exchanges.append(form)
        if self.exchange_error:
            return _build_json_response(self.exchange_error, 400)
        user = jwt.decode(form["assertion"], options={"verify_signature": False})
        return _build_token_response(
            self.issue_access_token(aud=form["scope"].rpartition("/")[0], azp=APP, oid=user["oid"])
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send_response(urlsplit(self.path).query)

    def do_POST(self):
        self._send_response(self.rfile.read(int(self.headers["Content-Length"])).decode())

    def log_message(self, *_):
        pass

    def _send_response(self, fields):
        path = urlsplit(self.path).path
        name = path.rpartition("/")[2] if path.startswith(f"/{TENANT}/") else path
        status, headers, text = self.server.issuer._handle_request(name, dict(parse_qsl(fields)))
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(text.encode())}.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(text.encode())


def _build_jwk(key_index):
    key = jwt.algorithms.RSAAlgorithm.to_jwk(get_private_key(key_index).public_key(), as_dict=True)
    return {"kty": "RSA", "use": "sig", "kid": f"key-{key_index}", "n": key["n"], "e": key["e"]}


def _build_token_response(token):
    return _build_json_response({"access_token": token, "token_type": "Bearer", "expires_in": 3600})


def _build_json_response(document, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(document)
