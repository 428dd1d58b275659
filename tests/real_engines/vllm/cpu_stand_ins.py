"""Plain torch in place of the compiled kernels that vLLM's wheel has only for GPUs. It is loaded as a vLLM plugin.

All else is the real server. The names that it replaces are private, which is why the version is pinned.
"""

import os

import linear_attention
import torch
import torch.nn.functional as F

STAND_INS = []


def stand_in(function):
    STAND_INS.append(function)
    return function


def spans(requests, starts):
    """For each request of a batch: its row in the batch, its row in the engine's tables, and where its tokens are."""
    starts = starts.tolist()
    return [(row, request, starts[row], starts[row + 1]) for row, request in enumerate(requests.tolist())]


@stand_in
def gather_block_table_cpu(table, output, requests, counts, _):
    for row, request in enumerate(requests.tolist()):
        output[row, : counts[request]] = table[request, : counts[request]]


@stand_in
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for _, request, start, end in spans(requests, starts) if enabled else ():
        slots[start:end] = table[request, positions[start:end] // size] * size + positions[start:end] % size


@stand_in
def prepare_prefill_inputs_cpu(inputs, following, requests, starts, tokens, prompts, computed):
    for _, request, start, end in spans(requests, starts):
        if (done := int(computed[request])) < prompts[request]:
            inputs[start:end] = tokens[request, done : (after := done + end - start)]
            following[..., request] = tokens[request, after] if after < prompts[request] else 0


@stand_in
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    targets = torch.zeros(count, dtype=torch.long)
    for _, request, start, end in spans(requests, starts):
        known = tokens[request, computed[request] + 1 :][: end - start]
        targets[start : start + len(known)] = known
    return targets


@stand_in
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, end in spans(requests, starts):
        lengths[row] = computed[request] + end - start
        positions[start:end] = computed[request] + torch.arange(end - start)


@stand_in
def prepare_mrope_positions_cpu(positions, prefilled, shifts, requests, starts, prompts, computed):
    for _, request, start, end in spans(requests, starts):
        steps = computed[request] + torch.arange(end - start)
        own = prefilled.unflatten(0, (-1, len(positions)))[request]
        positions[:, start:end] = own[:, steps] if computed[request] < prompts[request] else steps + shifts[request]


@stand_in
def combine_sampled_and_draft_tokens_cpu(inputs, requests, last, starts, lengths, prompts, *_):
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompts[requests]
    inputs[ends[decoding]] = last.view(-1)[requests[decoding]].to(inputs.dtype)
    return ends


@stand_in
def post_update_cpu(requests, computed, last, _, sampled, counts, rejected, starts, tokens, totals):
    for row, request, start, end in spans(requests, starts):
        if request >= 0:
            computed[request] += end - start - rejected[row]
            if counts[row]:
                last[request] = tokens[request, totals[request]] = sampled[row, 0]
                totals[request] += 1


@stand_in
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, tempers, *_):
    chosen = []
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[request]):
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), position)) % 2**32)
            noise = torch.rand(row.shape, generator=generator).clamp_(min=1e-20).log_().neg_().log_()
            row = (row / temperature if tempers else row) - noise
        chosen.append(row.argmax())
    return torch.stack(chosen)


@stand_in
def cpu_topk_sampling(logits, k):
    logits.masked_fill_(logits < logits.sort(descending=True).values.gather(1, k.long()[:, None] - 1), -torch.inf)


@stand_in
def cpu_topp_sampling(logits, p):
    mass = logits.softmax(1).sort(descending=True).values.cumsum(1)
    cpu_topk_sampling(logits, ((mass < p[:, None]).sum(1) + 1).clamp(max=logits.shape[1]))


@stand_in
def cpu_topk_topp_sampling(logits, k, p):
    cpu_topk_sampling(logits, k)
    cpu_topp_sampling(logits, p)


@stand_in
def cpu_attn_get_scheduler_metadata(*_, **__):
    return torch.zeros(1)


@stand_in
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    real = (slots >= 0).nonzero()[:, 0]
    for cache, new in ((keys, key), (values, value)):
        cache[slots[real] // cache.shape[2], :, slots[real] % cache.shape[2]] = new[real]


@stand_in
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, sliding_window, **_
):
    for row, _, start, end in spans(torch.arange(len(query_start_loc) - 1), query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        if sliding_window > 0:
            mask = mask.triu(length - (end - start) - sliding_window + 1)
        queries = query[None, start:end].transpose(1, 2)
        output[start:end] = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)[
            0
        ].transpose(0, 1)


def gdn_attention(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: str
) -> None:
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context, layer_name = get_forward_context(), _resolve_layer_name(layer_name)
    if context.attn_metadata is None:
        return
    layer, batch = context.no_compile_layers[layer_name], context.attn_metadata[layer_name]
    convolved, states = layer.kv_cache
    convolved = convolved if is_conv_state_dim_first() else convolved.transpose(1, 2)
    for row, slot, start, end in spans(batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc):
        if row >= batch.num_decodes and not batch.has_initial_state[row]:
            convolved[slot] = states[slot] = 0
        mixed = linear_attention.convolve(mixed_qkv[start:end], convolved[slot], layer.conv1d.weight)
        heads = (it[0] for it in layer.rearrange_mixed_qkv(mixed.contiguous()))
        gates = linear_attention.gates(layer.A_log, a[start:end], b[start:end], layer.dt_bias)
        core_attn_out[start:end] = linear_attention.delta_rule(*heads, *gates, states[slot])


def sleep(worker, level=1):
    """On a GPU, level 2 loses the weights. On a CPU a missing reload would not show."""
    for parameter in worker.model_runner.get_model().parameters() if level == 2 else ():
        parameter.data.fill_(torch.nan)


def register():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _cpu_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as gdn
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu_worker import CPUWorker

    for function in STAND_INS:
        setattr(_cpu_ops, function.__name__, function)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    # Only on x86 does it insist on Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    CPUWorker.sleep = sleep
    gdn_attention.__annotations__["layer_name"] = gdn.LayerNameType
    gdn.cpu_gdn_attention_core = gdn_attention
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
