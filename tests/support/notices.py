def strip_notices(data, *fields):
    """Return structured content without the notices in `fields`, each of which must be present."""
    assert all(isinstance(data.get(field), str) for field in fields), data
    return {name: value for name, value in data.items() if name not in fields}
