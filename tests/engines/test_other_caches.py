"""With `keep_kv_cache`, no later request hits any of vLLM's other caches, or it is refused."""

import json

import pytest

import pydist
from pydist import PydistError, RankError
from tests.engines import other_caches
from tests.engines.in_flight import KEEP_KV, status_of
from tests.engines.servers import build, serving

pytestmark = [pytest.mark.engines, pytest.mark.wide]


def test_a_hybrid_models_state(tmp_path):
    other_caches.check_a_hybrid_models_state(tmp_path)


def test_encoded_pictures(tmp_path):
    other_caches.check_encoded_pictures(tmp_path)


def connector(name, **options):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


def test_connectors_are_refused_by_name(tmp_path_factory):
    """The first keeps nothing, and the second keeps KV in a folder for ever."""
    store = connector("ExampleConnector", shared_storage_path=str(tmp_path_factory.mktemp("kv")))
    configs = connector("DecodeBenchConnector"), connector("MultiConnector", connectors=[store])
    specs = [("llama", f"--kv-transfer-config={json.dumps(config)}") for config in configs]
    for passing, keeping in serving(tmp_path_factory, *specs):
        with pydist.connect_engines(passing.url, build("llama", 1)) as engines:
            with pytest.raises(RankError, match="as they were.*--kv-transfer-config.*without keep"):
                engines.update(**KEEP_KV)
            assert status_of(passing.url).state == "serving"
            engines.update(in_flight="keep")
        with pytest.raises(PydistError, match="its ExampleConnector keeps KV that an update"):
            pydist.connect_engines(keeping.url, build("llama", 1))
