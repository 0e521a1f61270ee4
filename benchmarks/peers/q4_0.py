"""Rounds a GGUF file to Q4_0 with llama.cpp's own Python package, which spares a second compilation."""

import importlib
import sys
from pathlib import Path

from common.errors import UserError

K_BLOCK = 256


def write(llama_source: Path, wide: Path, rounded: Path) -> None:
    """As llama-quantize does without an importance matrix: the head gets 8 bits, and other matrices 4."""
    sys.path.append(str(llama_source / "gguf-py"))
    gguf = importlib.import_module("gguf")
    reader, types = gguf.GGUFReader(wide), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(rounded, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", "general.file_type")):
            writer.add_key_value(name, field.contents(), field.types[0], *field.types[1:2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    tensors = {each.name: each.data for each in reader.tensors}
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    if tensors[head].shape[1] % K_BLOCK == 0:
        raise UserError("llama-quantize gives this model's head Q6_K, which only it writes. Choose another.")
    for name, data in tensors.items():
        kind = types.F32 if data.ndim == 1 else types.Q8_0 if name == head else types.Q4_0
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
