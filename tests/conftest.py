import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import real_tokenizers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["PACKER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PACKER_TEST_DATA")
    if not folder:
        pytest.skip("PACKER_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tokenizer_named(tmp_path_factory):
    """The folder of one of the real tokenizers, built once."""
    root = tmp_path_factory.mktemp("tokenizers")

    def folder(name):
        if not (root / name).exists():
            getattr(real_tokenizers, name)().save_pretrained(root / name)
        return str(root / name)

    return folder
