import json
import os
import subprocess
import sys
from pathlib import Path


def test_kernels_compile_for_sm_90_and_only_while_warming_up(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_for_hopper"]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))
    assert len(report["models"]) == 5
    for model, result in report["models"].items():
        names = set(result["launched"])
        assert names >= {"add_norm", "attend", "rotate_and_cache", "checksum_layers"}
        assert ("merge" in names) == (not model.startswith("deterministic"))
        assert ("matmul" in names) == (not model.startswith("llama"))
        assert (names >= {"sort_rows", "mix", "norm_heads"}) == model.startswith(("qwen3", "deepseek"))
        assert names <= {kernel["name"] for kernel in report["compiled"]}
        assert not result["late"], model
    for kernel in report["compiled"]:
        assert kernel["shared"] <= 99 * 1024, kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["tensor_cores"] == (kernel["name"] in ("attend", "matmul") and not kernel["float32"])
