import itertools
import math

import pytest
import torch

from engine.kernels import cpu
from engine.kernels.matrix import FP8
from engine.kernels.reference import TorchKernels
from engine.kernels.triton import kernel_set

SETS = ["torch", *cpu.usable_instruction_sets(), "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
MASK = 2**64 - 1


def checksums(name, pool, pages, first_head=0):
    device = "cuda" if name == "cuda" else "cpu"
    if name in ("cuda", "interpreter"):
        kernels = kernel_set.TritonKernels()
    else:
        kernels = TorchKernels() if name == "torch" else cpu.CpuKernels(name, torch.float32, threads=2)
    return kernels.checksum(
        pool.to(device), torch.tensor(pages, dtype=torch.int64).to(device), first_head
    ).cpu()


def random_pool(shape, dtype):
    size, generator = math.prod(shape) * dtype.itemsize, torch.Generator().manual_seed(0)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator).view(dtype).view(shape)


def by_definition(head, index):
    data, total = head.view(torch.uint8).numpy().tobytes(), 0
    size = math.gcd(8, len(data) // len(head))
    for number, at in enumerate(range(0, len(data), size), index * len(data) // size + 1):
        x = int.from_bytes(data[at : at + size], "little", signed=True) + number * 0x9E3779B97F4A7C15 & MASK
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
        x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
        total += x ^ x >> 31
    return total & MASK


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        ((2, 16, 70), torch.float32),
        ((2, 4, 8), torch.bfloat16),
        ((1, 5, 50), torch.float16),
        ((1, 5, 50), FP8),
        ((1, 3, 7), FP8),
    ],
)
def test_every_set_gives_the_defined_numbers(name, layer, dtype):
    pool, pages = random_pool((4, 2, 3, *layer), dtype), [3, 0, 3]
    expected = [[by_definition(pool[page, head], 5 + head) for head in range(2)] for page in pages]
    ours = checksums(name, pool, pages, 5)
    assert ours.dtype == torch.int64
    assert [[each & MASK for each in row] for row in ours.tolist()] == expected
    assert checksums(name, pool, []).shape == (0, 2)


@pytest.mark.parametrize("name", SETS)
def test_neither_sharding_nor_a_pages_place_changes_it(name):
    pool = random_pool((2, 4, 2, 2, 4, 8), torch.bfloat16)
    far = 2**32 // pool[0].nbytes + 1
    shard = pool.new_empty(2 * far, 2, *pool.shape[2:])  # on a CPU, costs nothing until touched
    shard[-1] = pool[1, 2:]
    assert torch.equal(checksums(name, shard, [2 * far - 1], 2), checksums(name, pool, [1])[:, 2:])


@pytest.mark.parametrize("name", cpu.usable_instruction_sets())
def test_threads_share_many_pages(name):
    pool, pages = random_pool((9, 3, 30, 2, 16, 64), torch.bfloat16), [8, 1, 4, 0, 7, 2, 5]
    assert torch.equal(checksums(name, pool, pages), checksums("torch", pool, pages))


@pytest.mark.parametrize("zeros", [False, True])
def test_every_damage_gives_a_checksum_of_its_own(zeros):
    page = random_pool((2, 2, 2, 2, 8), torch.uint8) * (not zeros)
    pages = [page, page.flip(0), page.flip(1), page.flip(2), page.roll(1), torch.zeros_like(page)]
    changes = torch.eye(page.numel(), dtype=torch.uint8) * torch.arange(1, 256).byte().view(-1, 1, 1)
    pages += page ^ changes.view(-1, *page.shape)
    # Two flips of one bit cancel in a plain sum or XOR, and those of a top bit in any linear sum.
    for pair in map(list, itertools.combinations(range(page.numel() // 8), 2)):
        pages.append(page.clone())
        pages[-1].view(-1, 8)[pair] = page.view(-1, 8)[pair[::-1]]
        flips = torch.zeros(64, page.numel() // 8, dtype=torch.int64)
        flips[:, pair] = 1 << torch.arange(64)[:, None]
        pages += page ^ flips.view(torch.uint8).view(-1, *page.shape)
    pool = torch.stack(pages)
    sums = checksums("torch", pool, range(len(pool))).sum(1)
    assert len(sums.unique()) == len(set(map(bytes, pool.numpy()))) > 255 * page.numel()
