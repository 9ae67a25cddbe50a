import pytest

from tests import vision


@pytest.fixture(scope="session")
def model_named(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda name: vision.SMOLVLM if name == "smolvlm" else vision.folder_of(name, root)


@pytest.fixture(scope="session")
def qwen(model_named):
    return model_named("qwen2_5_vl")
