"""The tensors in which each library stores a quantized matrix. They all become a `Matrix`, with no loss."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.kernels.matrix import NIBBLES, Matrix, pack_nibbles, scale_values, unpack_nibbles
from engine.models.checkpoint.stored import WIDE_TYPES, Stored
from engine.models.quantization import FormatName, Scheme

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]
FLOATS, WORDS, BYTES, E4M3 = tuple(WIDE_TYPES), ("I32",), ("U8",), ("F8_E4M3",)
SCALAR: list[Shape] = [(), (1,), (1, 1)]
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs, among a word's codes


class Part(NamedTuple):
    types: tuple[str, ...]
    shapes: list[Shape]
    optional: bool = False

    def fits(self, stored: Stored | None) -> bool:
        return stored.type in self.types and stored.shape in self.shapes if stored else self.optional


class Format(Protocol):
    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        """By their names within the module. The first has the codes."""

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        """Raises ValueError for tensors that have the right shapes, and make no sense."""


class Scaled(NamedTuple):
    """A byte for each weight, under the weight's own name: FP8 from any library, and integers."""

    types: tuple[str, ...]
    scales: str = "weight_scale"  # under either of its names, it multiplies

    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        scales = _scale_shapes(scheme, rows, columns)
        types = FLOATS + BYTES if scheme.format == "fp8" and scheme.group else FLOATS  # MXFP8 has exponents
        parts = {"weight": Part(self.types, [(rows, columns)]), self.scales: Part(types, scales)}
        if scheme.format != "fp8":
            parts["weight_zero_point"] = Part(("I8",), scales, optional=not scheme.zeros)
            parts["weight_g_idx"] = Part(WORDS, [(columns,)], optional=not scheme.ordered)
        return parts

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        zeros, groups = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
        values = tensors["weight"]
        if scheme.bits == 4:
            if values.min() < -8 or values.max() > 7:
                raise ValueError("its values do not fit in 4 bits")
            values, zeros = pack_nibbles((values + 8).view(NIBBLES)), None if zeros is None else zeros + 8
        return _matrix(scheme, values, tensors[self.scales], zeros, groups)


class Packed:
    """compressed-tensors' pack-quantized: each row's codes fill 32-bit words, lowest bits first."""

    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        scales, zeros = _scale_shapes(scheme, rows, columns), (_words(scheme, rows), _groups(scheme, columns))
        return {
            "weight_packed": Part(WORDS, [(rows, _words(scheme, columns))]),
            "weight_scale": Part(FLOATS, scales),
            "weight_shape": Part(("I32", "I64"), [(2,)], optional=True),
            "weight_zero_point": Part(("I32", "I8"), [zeros, *scales], optional=not scheme.zeros),
            "weight_g_idx": Part(WORDS, [(columns,)], optional=not scheme.ordered),
        }

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        values, zeros = _values(scheme, tensors["weight_packed"], columns), tensors.get("weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _codes(scheme, zeros.T, rows).T
        elif zeros is not None:  # one for the whole matrix, or from an older version
            zeros = zeros + (8 if scheme.bits == 4 else 0)
        return _matrix(scheme, values, tensors["weight_scale"], zeros, tensors.get("weight_g_idx"))


class Gptq(NamedTuple):
    """Transposed. A word has the codes of some inputs, or the zero points of some outputs."""

    lowered: bool  # the first version of the format stores each zero point less one

    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        return {
            "qweight": Part(WORDS, [(_words(scheme, columns), rows)]),
            "qzeros": Part(WORDS, [(_groups(scheme, columns), _words(scheme, rows))]),
            "scales": Part(FLOATS, [(_groups(scheme, columns), rows)]),
            "g_idx": Part(WORDS, [(columns,)], optional=not scheme.ordered),
        }

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        ones = 0x11111111 if scheme.bits == 4 else 0x01010101  # added to whole words, which undoes any borrow
        zeros = _codes(scheme, tensors["qzeros"] + self.lowered * ones, rows).T
        values = _values(scheme, tensors["qweight"].T, columns)
        return _matrix(scheme, values, tensors["scales"].T, zeros, tensors.get("g_idx"))


class Awq:
    """Transposed. A word has the codes or the zero points of eight outputs, shuffled."""

    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        return {
            "qweight": Part(WORDS, [(columns, _words(scheme, rows))]),
            "qzeros": Part(WORDS, [(_groups(scheme, columns), _words(scheme, rows))]),
            "scales": Part(FLOATS, [(_groups(scheme, columns), rows)]),
        }

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        places = (torch.arange(0, rows, 8)[:, None] + torch.tensor(AWQ_PLACES)).flatten()[:rows]
        # Two inputs' bytes trade halves before they are transposed, so that no code is ever a byte wide.
        even, odd = tensors["qweight"].view(NIBBLES).unflatten(0, (-1, 2)).unbind(1)
        halves = (even & 15 | odd << 4).T.contiguous(), (even >> 4 | odd & 0xF0).T.contiguous()
        values = torch.stack(halves, 1).flatten(0, 1)[places]
        zeros = _codes(scheme, tensors["qzeros"], rows + -rows % 8).T[places]
        return _matrix(scheme, values, tensors["scales"].T, zeros, None)


class Nvfp4(NamedTuple):
    """FP4, with a scale in FP8 for each 16 inputs, and one more for the matrix."""

    codes: str
    factor: str
    divides: bool

    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        return {
            self.codes: Part(BYTES, [(rows, columns // 2)]),
            "weight_scale": Part(E4M3, [(rows, _groups(scheme, columns))]),
            self.factor: Part(FLOATS, SCALAR),
        }

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        factor = tensors[self.factor].float().reshape(1, 1)
        factors = (1 / factor if self.divides else factor).expand(rows, 1)
        return Matrix(tensors[self.codes], tensors["weight_scale"], scheme.group, factors=factors, fp4=True)


class Mxfp4(NamedTuple):
    """FP4, with a power of two for each 32 inputs."""

    codes: str
    scales: str

    def parts(self, scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
        groups = _groups(scheme, columns)
        return {
            self.codes: Part(BYTES, [(rows, columns // 2), (rows, groups, scheme.group // 2)]),
            self.scales: Part(BYTES, [(rows, groups)]),
        }

    def read(self, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> Matrix:
        values = tensors[self.codes].flatten(1)[:, : columns // 2]
        return Matrix(values, tensors[self.scales], scheme.group, fp4=True)


FORMATS: dict[FormatName, tuple[Format, ...]] = {
    "fp8": (Scaled(E4M3), Scaled(E4M3, "weight_scale_inv")),
    "int8": (Scaled(("I8",)), Packed()),
    "int4": (Packed(), Scaled(("I8",))),  # the second is compressed-tensors' int-quantized
    "awq": (Awq(),),
    "gptq": (Gptq(lowered=True),),
    "gptq_v2": (Gptq(lowered=False),),
    "nvfp4": (  # ModelOpt's, and compressed-tensors'
        Nvfp4("weight", "weight_scale_2", divides=False),
        Nvfp4("weight_packed", "weight_global_scale", divides=True),
    ),
    "mxfp4": (Mxfp4("weight_blocks", "weight_scales"), Mxfp4("weight_packed", "weight_scale")),
}


class Quantized(NamedTuple):
    scheme: Scheme
    format: Format
    parts: dict[str, Stored]


def claim(schemes: list[Scheme], module: str, shape: Shape, left: dict[str, Stored]) -> Quantized | None:
    """Takes a module's tensors out of `left`. None if it has no codes, ValueError if the rest is amiss."""
    problems = []
    for scheme, form in _ways(schemes):
        parts = form.parts(scheme, *shape)
        found = {name: each for name in parts if (each := left.get(f"{module}.{name}"))}
        (first, codes), *_ = parts.items()
        if first not in found or found[first].type not in codes.types:
            continue
        if not (wrong := [name for name, part in parts.items() if not part.fits(found.get(name))]):
            return Quantized(scheme, form, {name: left.pop(f"{module}.{name}") for name in found})
        has, wanted = found.get(wrong[0]), parts[wrong[0]]
        state = f"is {has.type} of shape {has.shape}" if has else "is missing"
        needed = f"{scheme.format} needs {' or '.join(wanted.types)} of shape {wanted.shapes[0]}"
        problems.append((len(found), f"{module}.{wrong[0]} {state}, but {needed}"))
    if problems:
        raise ValueError(max(reversed(problems), key=lambda each: each[0])[1])
    return None


def _ways(schemes: list[Scheme]) -> Iterator[tuple[Scheme, Format]]:
    """An FP8 checkpoint with blocks may scale some of its weights by row, or as a whole."""
    for scheme in sorted(schemes, key=lambda each: -each.bits):  # a byte may hold an int8 or an int4
        plainer = [replace(scheme, group=0, height=1)] if scheme.format == "fp8" and scheme.group else []
        yield from ((each, form) for each in (*plainer, scheme) for form in FORMATS[scheme.format])


def input_order(scheme: Scheme, groups: Tensor | None) -> Tensor | None:
    """The inputs group by group, from each one's group. None if a matrix does without an order."""
    if groups is None or (groups == -1).all():  # as compressed-tensors left those that it had no use for
        return None
    (ascending, order), places = groups.sort(stable=True), torch.arange(len(groups))
    if not torch.equal(ascending.long(), places // (scheme.group or len(groups))):
        raise ValueError(f"its g_idx does not put {scheme.group or 'all'} inputs in each group")
    return order if scheme.ordered or not torch.equal(order, places) else None


def _matrix(
    scheme: Scheme, values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None
) -> Matrix:
    """Every row gets scales of its own, so that rows can be cut and joined anywhere."""
    rows = len(values)
    height = rows if scales.numel() == 1 and not scheme.group else scheme.height

    def by_row(each: Tensor) -> Tensor:
        return each.reshape(-(-rows // height), -1).repeat_interleave(height, 0)[:rows]

    matrix = Matrix(
        values, by_row(scales if scheme.bits == 4 else scale_values(scales)), scheme.group, height
    )
    if zeros is not None and (scheme.zeros or (zeros != matrix.usual_zero).any()):
        matrix = matrix._replace(zeros=by_row(zeros))
    if (order := input_order(scheme, groups)) is None:
        return matrix
    values = matrix.codes()[:, order]
    values = pack_nibbles(values) if scheme.bits == 4 else values
    return matrix._replace(values=values, order=order.int(), inputs=len(order))


def _scale_shapes(scheme: Scheme, rows: int, columns: int) -> list[Shape]:
    if scheme.group:
        return [(-(-rows // scheme.height), _groups(scheme, columns))]
    return [(rows, 1), (rows,), *SCALAR]


def _groups(scheme: Scheme, columns: int) -> int:
    return -(-columns // (scheme.group or columns))


def _words(scheme: Scheme, codes: int) -> int:
    return -(-codes * scheme.bits // 32)


def _values(scheme: Scheme, words: Tensor, count: int) -> Tensor:
    """As a `Matrix` has them, from rows of words whose codes have no sign."""
    values = words.contiguous().flatten().view(NIBBLES).view(len(words), -1)[:, : count * scheme.bits // 8]
    return values if scheme.bits == 4 else (values ^ 0x80).view(torch.int8)


def _codes(scheme: Scheme, words: Tensor, count: int) -> Tensor:
    """The same, in an int8 each."""
    values = _values(scheme, words, count + count % 2)
    return (unpack_nibbles(values) if scheme.bits == 4 else values).view(torch.int8)[:, :count]
