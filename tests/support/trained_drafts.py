"""Tiny targets with heads that have learned to draft for them, in a few seconds.

A token of text is a pair (slot, value). Near its start a prompt has one entry for each slot, which gives the
slot a value. The next token has the value of the last token's slot, and a slot that follows from the value of
the token before the last. A head gets that earlier token from the target's state, and the entry only by
attending over the prompt's draft KV. So it drafts badly if either is missing or out of step.
"""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.drafts import PlainEagle3, PlainNextN, residuals_of

SLOTS = 6
TEXT, ENTRIES, VOCABULARY = 10, 50, 96  # the first id of each kind, and the number of all
ENTRIES_END = 32  # they lie in a prompt's first two pages
LONGEST = 192
RATE, MOST_STEPS, LEARNED, SEEDS = 0.007, 200, 0.04, 8
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "eos_token_id": None,
    "initializer_range": 0.08,
}
LLAMA = {"model_type": "llama", "num_key_value_heads": 2}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 0.5,
}


def prompt(seed):
    """Of 40 to 80 tokens. The models have learned answers of up to 112."""
    generator = torch.Generator().manual_seed(seed)
    length = int(torch.randint(40, 81, (), generator=generator))
    table = torch.randperm(SLOTS, generator=generator)  # or answers would soon repeat one token
    return _texts(table[None], length, generator)[0][0].tolist()


def _texts(table, length, generator=None):
    """Random texts, with the token that should follow each position, or -100 where there is no rule."""
    count = len(table)
    slots, values = torch.randint(SLOTS, (2, count, length), generator=generator)
    end = min(ENTRIES_END, length // 2)
    places = 1 + torch.rand(count, end - 1, generator=generator).argsort(1)[:, :SLOTS]
    tokens = (TEXT + slots * SLOTS + values).scatter(1, places, ENTRIES + torch.arange(SLOTS) * SLOTS + table)
    following = TEXT + (values.roll(1, 1) + 1) % SLOTS * SLOTS + table.gather(1, slots)
    return tokens, following.masked_fill(torch.arange(length) <= places.amax(1, keepdim=True) + 1, -100)


def _trained(make, loss_of):
    """Some seeds get stuck, and which ones may depend on a processor's rounding. So it tries the next."""
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        model = make()
        optimizer = torch.optim.Adam(model.parameters(), RATE, (0.9, 0.95), foreach=True)
        # Short texts teach the rule cheaply, and then long ones stretch it.
        if all(_learns(model, loss_of, optimizer, *texts) for texts in ((16, 20), (3, LONGEST))):
            return model.eval().requires_grad_(False)
    raise AssertionError(f"none of {SEEDS} seeds learned the rule")


def _learns(model, loss_of, optimizer, count, length):
    losses = []
    for step in range(MOST_STEPS):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 10, 1)
        optimizer.zero_grad()
        loss = loss_of(model, *_texts(torch.randint(SLOTS, (count, SLOTS)), length))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        losses.append(loss.item())
        if step >= 8 and max(losses[-8:]) < LEARNED:
            return True
    return False


def _loss(logits, wanted):
    return functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())


def _trained_target(folder, family):
    def make():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPE | family))
        # With a dimension for each slot and each value of each kind of token, it learns in a few steps.
        embedding, pairs = model.model.embed_tokens.weight.detach().mul_(0.1), torch.arange(SLOTS**2)
        for first, dimension in ((TEXT, 0), (ENTRIES, 2 * SLOTS)):
            embedding[first + pairs, dimension + pairs // SLOTS] = 3
            embedding[first + pairs, dimension + SLOTS + pairs % SLOTS] = 3
        return model

    model = _trained(make, lambda model, tokens, wanted: _loss(model(tokens, use_cache=False).logits, wanted))
    model.save_pretrained(folder)
    return model


def trained_eagle3(folder):
    """The target's folder, the head's, and `prompt`. The head drafts only the tokens of text."""
    target = _trained_target(folder / "target", LLAMA)

    def loss_of(head, tokens, wanted):
        states = head.reduce(residuals_of(target, tokens[:, :-1]))
        _, logits = head(target.model.embed_tokens(tokens[:, 1:]), states)
        return _loss(logits, torch.where(wanted < 0, wanted, wanted - TEXT)[:, 1:])

    head = _trained(lambda: PlainEagle3(target.config, (0, 1, 2), TEXT + torch.arange(SLOTS**2)), loss_of)
    return folder / "target", head.save(folder / "head", target.config, "sglang"), prompt


def trained_nextn(folder):
    """As `trained_eagle3`, but the layer is in the target's checkpoint."""
    target = _trained_target(folder, DEEPSEEK)

    def loss_of(head, tokens, wanted):
        states = target.model(tokens[:, :-1], use_cache=False).last_hidden_state
        return _loss(target.lm_head(head(target.model.embed_tokens(tokens[:, 1:]), states)), wanted[:, 1:])

    return _trained(lambda: PlainNextN(folder), loss_of).save(folder), None, prompt
