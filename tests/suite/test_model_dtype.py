from gpubench import load_suite
from gpubench.suite import Selection, expand

LAYERS = """
batch = 2
input = {steps = 4, features = 32}
layer = [{op = "rms_norm"}, {op = "dense", units = 32}, {op = "moe", experts = 4, active = 2, units = 16}]
"""


def kinds(path, text):
    path.write_text(text)
    cases = [entry.case for entry in expand(load_suite(path), Selection(dtypes=["fp8"], passes=["forward"]))]
    return [(case.dtype, case.op.weight_format) for case in cases]


def test_fp8_on_a_model_is_for_its_products_alone(tmp_path):
    path = tmp_path / "suite.toml"
    assert kinds(path, f"model = true{LAYERS}") == [("bfloat16", None), ("float8_e4m3", None), ("bfloat16", "fp8")]
    assert kinds(path, LAYERS) == [("float8_e4m3", None)] * 3
