"""A token provider's own words may hold the secret that it was using."""

import pytest

from inferstream.config.oauth import Tokens
from inferstream.errors import SetupError


def test_a_providers_exception_is_named_and_placed_but_not_quoted(tmp_path):
    (tmp_path / "provider.py").write_text("def get():\n    raise ConnectionError('/token?client_secret=' + 'hunter2')")
    with pytest.raises(SetupError, match=r"raised ConnectionError at .*provider\.py:2") as raised:
        Tokens(f"{tmp_path}/provider.py:get").current()
    assert "hunter2" not in str(raised.value)
