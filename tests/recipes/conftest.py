import pytest


@pytest.fixture(autouse=True)
def token_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "tokens"


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A tiny model's folder: with dropout and tied weights, and without a chat template."""
    from tests.support.language_models import save_gpt2

    return save_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder: without dropout, and with a chat template."""
    from tests.support.language_models import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))
