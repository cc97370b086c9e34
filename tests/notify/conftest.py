import pytest

from tests.notify.listeners import serving_webhook


@pytest.fixture
def hook(monkeypatch):
    with serving_webhook() as hook:
        monkeypatch.setenv("HOOK", hook.url)
        yield hook
