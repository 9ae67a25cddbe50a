import gc
import os
import shutil
from functools import lru_cache
from pathlib import Path

import fastokens
import pytest
from hypothesis import HealthCheck, settings

import packer
from packer.encode import reference
from packer.store.manifest import checksum
from tests import real_tokenizers
from tests.support import SAMPLES

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: slow, or more of what another test shows; for `make test-all`")


def pytest_itemcollected(item):
    """These two vocabularies take a quarter of a minute each to build and describe. Qwen's is of their kind."""
    if hasattr(item, "callspec") and item.callspec.params.get("vocabulary") in ("llama3", "tekken"):
        item.add_marker("exhaustive")


def pytest_collection_finish():
    """Or each full collection of garbage walks through all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Parallel workers share the described tokenizers. Each has builds of its own, since tests remove those."""
    folder, base = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "described"
    shared.mkdir(exist_ok=True)
    (folder / "tokenizers").symlink_to(shared)
    os.environ["PACKER_CACHE"] = str(folder)


@pytest.fixture(scope="session", autouse=True)
def parse_each_vocabulary_once():
    """packer keeps only its last encoder, and the tests go back and forth between a few, at up to 2 s a time."""
    load_backend, backends = reference.load_backend, {}

    def by_content(path):
        key = checksum(path)
        if key not in backends:
            backends[key] = load_backend(path)
        return backends[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "load_backend", by_content)
        patch.setattr(fastokens.Tokenizer, "from_json_str", lru_cache(16)(fastokens.Tokenizer.from_json_str))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PACKER_TEST_DATA")
    if not folder:
        pytest.skip("PACKER_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tokenizer_named():
    return real_tokenizers.folder_of


@pytest.fixture(scope="session")
def packed_once(tmp_path_factory, own_cache):
    out = tmp_path_factory.mktemp("sample") / "packed"
    packer.tokenize(SAMPLES / "moss.jsonl", out=out)
    packer.balance(out, dp=4)
    return out


@pytest.fixture
def packed(packed_once, tmp_path):
    """The sample data, tokenized and balanced for four ranks, in a copy of the test's own."""
    return shutil.copytree(packed_once, tmp_path / "packed")
