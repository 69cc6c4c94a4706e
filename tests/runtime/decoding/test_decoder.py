import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.runtime.decoding import session
from tests.support import CPU_BACKENDS, need_backend

WORDS, DEPTH = 40, 32
RANDOM = np.random.default_rng(0)
TABLE, PLACES, MIX, HEAD = (
    RANDOM.standard_normal(shape, "f") for shape in [(WORDS, DEPTH), (300, DEPTH), (DEPTH, 3 * DEPTH), (DEPTH, WORDS)]
)
ON_DEVICES = [["tvm-cpu"], ["xla"], ["tvm-opencl"], pytest.param(["cupy", "tvm-cuda"], marks=pytest.mark.gpu)]


def built(static=False, window=None, tokens="length"):
    """One layer of attention, with a cache that grows, or with one that has room to spare."""
    network = rb.Network()
    ids, places = (network.input(name, ("batch", tokens), "int64") for name in ("input_ids", "position_ids"))
    x = xp.take(TABLE, ids, axis=0) + xp.take(PLACES, places, axis=0)
    query, *new = xp.unstack(xp.reshape(x @ MIX / 5, (*x.shape[:2], 3, 2, DEPTH // 2)), axis=2)
    cache = []
    for name, part in zip(("key", "value"), new, strict=True):
        past = network.input(f"past_{name}", ("batch", "past_length", 2, DEPTH // 2))
        cache.append(nn.update_slice(past, part, places[:, 0], axis=1) if static else xp.concat([past, part], axis=1))
        network.output(f"present_{name}", cache[-1])
    y = nn.attention(query, *cache, causal=True, offset=places[:, 0], window=window)
    network.output("logits", nn.rms_norm(xp.reshape(y, x.shape) + x / 9) @ HEAD / 3)
    return network


def logits_after(ids, window=None):
    """By NumPy, with no cache."""
    x = TABLE[ids] + PLACES[: len(ids)]
    query, key, value = (x @ MIX / 5).reshape(len(ids), 3, 2, -1)[-(window or len(ids)) :].transpose(1, 2, 0, 3)
    weights = np.exp(np.einsum("hd,hkd->hk", query[:, -1], key) / 4)
    y = np.einsum("hk,hkd->hd", weights / weights.sum(1, keepdims=True), value).ravel() + x[-1] / 9
    return y / np.sqrt(np.mean(y * y) + 1e-5) @ HEAD / 3


def greedy(ids, count, window=None):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits_after(ids, window).argmax()))
    return ids[-count:]


@pytest.fixture(scope="module")
def decoder():
    return rb.Decoder(built(), 32, backends=["tvm-cpu"])


@pytest.mark.parametrize("backends", ON_DEVICES, ids=lambda names: names[-1])
def test_long_and_unequal_prompts_on_each_backend(backends):
    need_backend(backends[-1])
    prompts = [RANDOM.integers(0, WORDS, length).tolist() for length in (280, 1, 30)]
    rows = zip(*rb.Decoder(built(), 300, backends=backends).generate(prompts, 5), strict=True)
    assert list(map(list, rows)) == [greedy(prompt, 5) for prompt in prompts]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_looking_at_a_step_changes_no_answer(backend):
    decoder = rb.Decoder(built(), 16, backends=[backend])
    first = list(decoder.generate([3, 1, 4], 3))
    assert backend in str(decoder.explain()) and backend in str(decoder.profile(runs=1))
    assert first + list(decoder.generate([3, 1, 4, *first], 3)) == greedy([3, 1, 4], 6)


@pytest.mark.parametrize("options", [{"static": True}, {"window": 3}, {"tokens": 1}], ids=str)
def test_other_ways_to_build_one(options):
    tokens = rb.Decoder(built(**options), 16, backends=["reference"]).generate(np.array([3, 1, 4, 1, 5]), 11)
    assert list(tokens) == greedy([3, 1, 4, 1, 5], 11, options.get("window"))


def test_only_what_the_last_turn_lacks_is_run(decoder, monkeypatch):
    answer, lengths, shared_length = list(decoder.generate([1, 2, 3], 6)), [], session._shared_length
    monkeypatch.setattr(session, "_shared_length", lambda *both: lengths.append(shared_length(*both)) or lengths[-1])
    for prompt in ([1, 2, 3, *answer, 7, 8], [1, 2, 9, 9], [1, 2, 9, 9]):
        assert list(decoder.generate(prompt, 4)) == greedy(prompt, 4)
    assert lengths == [8, 2, 3]


def test_stop_tokens_end_each_row_and_are_not_given(decoder):
    first, second = greedy([1], 8), greedy([2, 5], 8)
    stop = first[3]
    before = [list(itertools.takewhile(lambda token: token != stop, row)) for row in (first, second)]
    assert list(decoder.generate([1], 8, stop=stop)) == before[0]
    assert list(decoder.generate([[1], [2, 5]], 8, stop=[stop])) == list(map(list, itertools.zip_longest(*before)))


def test_generations_that_overlap_do_not_share_a_cache(decoder):
    prompts = [[1, 2, 3], [1, 2, 4, 9], [30]]
    taking_turns = zip(*(decoder.generate(prompt, 9) for prompt in prompts), strict=True)
    assert list(map(list, zip(*taking_turns, strict=True))) == [greedy(prompt, 9) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda x: list(decoder.generate(x, 9)), prompts * 3)) == [
            greedy(x, 9) for x in prompts * 3
        ]


@pytest.mark.parametrize("backends", [ON_DEVICES[0], ON_DEVICES[-1]], ids=lambda names: names[-1])
@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"temperature": 3.0, "top_k": 9, "top_p": 0.7}], ids=str)
def test_tokens_are_drawn_with_the_right_chances(backends, options):
    chances = np.exp(logits_after([7]) / options["temperature"])
    order = np.argsort(-chances)[: options.get("top_k")]
    order = order[np.cumsum(chances[order]) - chances[order] < options.get("top_p", 2) * chances[order].sum()]
    decoder = rb.Decoder(built(), 4, backends=backends)
    drawn = Counter(x for seed in range(16) for x in next(decoder.generate([[7]] * 250, 1, seed=seed, **options)))
    assert drawn.keys() <= set(order)
    np.testing.assert_allclose([drawn[x] / 4000 for x in order], chances[order] / chances[order].sum(), atol=0.025)


def test_a_seed_repeats_its_draws(decoder):
    draws = [list(decoder.generate([7], 20, temperature=2.0, seed=seed)) for seed in (1, 1, 2, None, None)]
    assert draws[0] == draws[1] and len({*map(tuple, draws)}) == 4
    assert list(decoder.generate([7], 5, temperature=0)) == list(decoder.generate([7], 5, top_k=1)) == greedy([7], 5)
    assert next(decoder.generate([7], suppress=greedy([7], 1))) == np.argsort(logits_after([7]))[-2]


def test_a_full_cache_is_an_error_and_loses_no_token(decoder):
    assert list(decoder.generate([1, 2], 30)) == greedy([1, 2], 30)
    with pytest.raises(rb.InputError, match="the cache is full: 2 tokens and 31 more are over max_length=32"):
        decoder.generate([1, 2], 31)
    given = []
    with pytest.raises(rb.InputError, match="the cache is full"):
        given.extend(decoder.generate([1, 2]))
    assert given == greedy([1, 2], 30)


def test_a_place_past_the_models_own_table_is_an_error():
    tokens = rb.Decoder(built(), 400, backends=["tvm-cpu"]).generate([1] * 299, 5)
    assert [next(tokens), next(tokens)] == greedy([1] * 299, 2)
    with pytest.raises(rb.InputError, match="cannot take 301 tokens"):
        next(tokens)


@pytest.mark.parametrize(
    ("ids", "options", "problem"),
    [
        ([], {}, "a prompt is empty"),
        ([[1], []], {}, "a prompt is empty"),
        ("Hello", {}, "a list of tokens' numbers"),
        ([1.5], {}, "a list of tokens' numbers"),
        (3, {}, "a list of tokens' numbers"),
        ([40], {}, "has the token 40, and the model's are from 0 to 39"),
        ([1], {"max_tokens": -1}, "max_tokens must be"),
        ([1], {"top_p": 0}, "top_p must be"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"source": [1]}, "has no encoder"),
    ],
)
def test_bad_calls_are_refused_at_once(decoder, ids, options, problem):
    with pytest.raises(rb.InputError, match=problem):
        decoder.generate(ids, **options)


def test_a_network_that_is_no_decoder_is_refused(export):
    with pytest.raises(rb.ModelError, match="no decoder, as it has no integer input 'input_ids'"):
        rb.Decoder(rb.load(export("optimum_whisper").folder / "encoder_model.onnx"))
    with pytest.raises(rb.ModelError, match="no decoder, as it has no past keys and values"):
        rb.Decoder(rb.load(export("optimum_t5").folder / "encoder_model.onnx"))
    with pytest.raises(rb.InputError, match="give that network as encoder="):
        rb.Decoder(rb.load(export("optimum_t5").path))
    network = built()
    network.output("present_state", network.input("past_state", ("batch", 4)) + 1)
    with pytest.raises(rb.UnsupportedError, match="'present_state' is not 'past_state' with the new tokens appended"):
        rb.Decoder(network)


def test_a_saved_decoder_generates_the_same(tmp_path):
    built(window=4).save(tmp_path / "decoder.rabbet")
    with rb.Decoder(rb.load(tmp_path / "decoder.rabbet"), 16, backends=["reference"]) as decoder:
        assert list(decoder.generate([3, 1, 4], 8)) == greedy([3, 1, 4], 8, 4)
    with pytest.raises(rb.Error, match="closed"):
        decoder.generate([1])


def test_a_profile_shows_no_copy_of_the_cache(decoder):
    list(decoder.generate([1, 2, 3], 2))
    kernels = [timing.step.name for timing in decoder.profile(runs=1).timings]
    assert any("attention" in name for name in kernels) and not any("cache" in name for name in kernels)
