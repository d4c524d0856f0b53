"""What the plug-in does to a vLLM that it does not support. `make test-vllm` has the real one."""

import pytest

FACTORY = """
class WeightTransferEngineFactory:
    def register_engine(*entry):
        print(*entry)
"""


@pytest.mark.parametrize("factory", [None, "", FACTORY])
def test_it_loads_nothing_and_names_its_versions_once_chosen(run_program, tmp_path, factory):
    (folder := tmp_path / "vllm/distributed/weight_transfer").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '0.32.1'")
    if factory is not None:
        (folder / "factory.py").write_text(factory)
    code = """
        before = set(sys.modules)
        import peerlane.integrations.vllm as plugin
        plugin.register()
        print(*sorted(name for name in set(sys.modules) - before if not name.startswith("vllm")))
        try:
            plugin.PeerlaneWeightTransferEngine
        except ImportError as error:
            print(error)
    """
    *entered, loaded, error = run_program(code, PYTHONPATH=str(tmp_path)).splitlines()
    assert entered == ["peerlane peerlane.integrations.vllm PeerlaneWeightTransferEngine"] * bool(
        factory
    )
    assert loaded == "peerlane.integrations peerlane.integrations.vllm"
    assert "support vLLM 0.35.x, and this is 0.32.1" in error
