"""Batched generation against transformers' `generate` on one prompt at a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from relit import RelitError
from relit.models.generation import DEFAULT_MAX_NEW_TOKENS, checked_settings, generate
from relit.runtime.seeds import derive
from tests.support.tiny_seq2seq import END, SHAPES, alone, network

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [4], [3, END, 9], [7, 7, 1, 4, 5], [11, 3, 3]]


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 8},
        {"max_new_tokens": 8, "num_beams": 3, "length_penalty": 2.0},
        {"max_length": 11, "min_length": 6},
        {"max_new_tokens": 8, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 8, "repetition_penalty": 3.0},
        {"max_new_tokens": 8, "encoder_repetition_penalty": 3.0},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_a_batch_gives_each_prompt_what_it_gets_alone(kind, settings):
    model = network(kind)
    expected = [alone(model, prompt, settings) for prompt in PROMPTS]
    assert any(expected)
    assert [ids for ids, _ in generate(model.train(), PROMPTS, settings)] == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(("name", "off"), [("num_beams", 1), ("length_penalty", 1.0)])
def test_none_turns_off_a_models_setting_for_beams(name, off):
    model = network("t5")
    model.generation_config.update(num_beams=3, length_penalty=2.0, max_new_tokens=8)
    assert generate(model, PROMPTS, {name: None}) == generate(model, PROMPTS, {name: off})


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 2])
def test_sampling_depends_on_each_prompts_seed_only(kind, beams):
    model = network(kind)
    settings = {"do_sample": True, "temperature": 9.0, "num_beams": beams, "max_new_tokens": 6}
    state = torch.get_rng_state()
    together = generate(model, PROMPTS, settings, seeds=range(10, 15))
    apart = [generate(model, [p], settings, seeds=[10 + n])[0] for n, p in enumerate(PROMPTS)]
    assert together == apart
    assert together != generate(model, PROMPTS, settings, seeds=range(5))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "more",
    [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"guidance_scale": 1.5}],
    ids=str,
)
def test_no_kind_of_sampling_reads_the_global_generator(more):
    model, state = network("gpt2"), torch.get_rng_state()
    settings = {"do_sample": True, "temperature": 9.0, "max_new_tokens": 6} | more
    assert generate(model, PROMPTS, settings) == generate(model, PROMPTS, settings)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sample_is_the_winner_of_its_seeds_exponential_race():
    model, generator = network("gpt2"), torch.Generator().manual_seed(derive(7))
    ids = [4, 5]
    for _ in range(8):
        scores = model(torch.tensor([ids])).logits[0, -1] / 9
        scores[END] = -torch.inf
        times = torch.empty(len(scores)).exponential_(generator=generator)
        ids.append(int((scores.softmax(0) / times).argmax()))
    settings = {"do_sample": True, "temperature": 9.0, "max_new_tokens": 8, "min_new_tokens": 8}
    assert generate(model, [[6], [4, 5]], settings, seeds=[1, 7])[1].ids == ids[2:]


def test_sampling_leaves_torch_as_it_was_for_other_threads_and_after_an_error():
    def draw_elsewhere(_, scores):
        with ThreadPoolExecutor(1) as pool:
            drawn = pool.submit(torch.multinomial, torch.ones(1), 3, replacement=True).result()
        raise KeyError(drawn.tolist())

    stock = torch.multinomial
    settings = {"do_sample": True, "num_beams": 2, "logits_processor": [draw_elsewhere]}
    with pytest.raises(KeyError, match="0, 0, 0"):
        generate(network("gpt2"), [[4]], settings)
    assert torch.multinomial is stock


def test_samples_follow_the_filtered_distribution():
    model = network("gpt2")
    settings = {"do_sample": True, "top_k": 3, "temperature": 4.0, "max_new_tokens": 1}
    drawn = [(ids or [END])[0] for ids, _ in generate(model, [[4]] * 2000, settings)]
    top = (model(torch.tensor([[4]])).logits[0, 0].detach() / 4).topk(3)
    assert set(drawn) == set(top.indices.tolist())
    shares = [drawn.count(token) / 2000 for token in top.indices.tolist()]
    assert shares == pytest.approx(top.values.softmax(0).tolist(), abs=0.04)


def test_the_call_beats_the_model_which_beats_the_defaults():
    model = network("llama")
    model.generation_config.suppress_tokens = [END]

    def length(settings=None, defaults=None):
        ((ids, hit_limit),) = generate(model, [[4, 5]], settings, defaults=defaults)
        assert hit_limit
        return len(ids)

    model.generation_config.max_length = 20
    assert length() == DEFAULT_MAX_NEW_TOKENS
    assert length(defaults={"max_new_tokens": 3}) == 3
    model.generation_config.max_new_tokens = 4
    assert length(defaults={"max_new_tokens": 3}) == 4
    assert length({"max_length": 7}) == 5


def test_each_prompt_may_fill_the_models_positions():
    prompts = [[4] * length for length in (2, 29, 32)]
    results = generate(network("gpt2"), prompts, {"suppress_tokens": [END]})
    assert [(len(ids), hit) for ids, hit in results] == [(30, True), (3, True), (0, True)]


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_only_an_output_that_did_not_end_by_itself_hit_the_limit(kind):
    model = network(kind)
    eager = {"sequence_bias": [[[END], 100.0]], "max_new_tokens": 5}
    ((ids, hit_limit),) = generate(model, [[4]], eager | {"min_new_tokens": 3})
    assert (len(ids), hit_limit) == (3, False)
    assert generate(model, [[4]], eager | {"min_new_tokens": 5})[0].hit_limit


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beam": 4}, "no setting 'num_beam'; did you mean num_beams"),
        ({"max_new_tokens": "64"}, "max_new_tokens must be a whole number"),
        ({"num_return_sequences": 2}, "one output"),
    ],
)
def test_bad_settings_are_refused_before_any_model_runs(settings, message):
    with pytest.raises(RelitError, match=message):
        checked_settings(settings)


def test_a_bad_value_gives_one_line():
    with pytest.raises(RelitError, match=r"check its settings: .*temperature"):
        generate(network("gpt2"), [[4]], {"do_sample": True, "temperature": -1.0})


def test_padding_with_the_end_token_does_not_count_as_repeating_it():
    model = network("gpt2")
    settings = {"pad_token_id": END, "repetition_penalty": 1e3, "max_new_tokens": 2}
    settings |= {"sequence_bias": [[[END], 100.0]]}
    assert [ids for ids, _ in generate(model, [[4], [5, 6, 7]], settings)] == [[], []]


def test_a_network_that_cannot_generate_is_named():
    with pytest.raises(RelitError, match="Linear has no `generate`"):
        generate(torch.nn.Linear(1, 1), [[4]])


@pytest.mark.parametrize("beams", [1, 2])
def test_sampling_from_nan_is_an_error(beams):
    settings = {"do_sample": True, "num_beams": beams}
    settings["logits_processor"] = [lambda _, scores: scores * torch.nan]
    with pytest.raises(RuntimeError, match="are NaN"):
        generate(network("gpt2"), [[4]], settings)
