from tests.support.isolation import fresh_cache, strict_warnings  # noqa: F401
