"""The recipes for text, code and music, through the real command at a small size."""

import json
import shutil
import sysconfig
from collections import Counter
from pathlib import Path

import pytest
import torch
from symusic import Note, Score, Track
from transformers import AutoModelForCausalLM, AutoTokenizer

import relit as library
from relit import RelitError
from relit.datamodules import CausalLMDataModule
from relit.datamodules.text.syntax_trees import KINDS, as_record, python_nodes
from relit.lit_modules import CausalLMModule
from relit.tasks.midi import MidiCodec
from tests.conftest import ROOT
from tests.support import tiny_causal as tiny
from tests.support.processes import relit
from tests.support.resuming import run_state

SMALL = {"model_type": "gpt2", "n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 64}
# The data replaces this size, which would otherwise be GPT-2's 50,257.
SMALL |= {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}
MODULES = ["bisect", "colorsys", "copy", "fnmatch", "glob", "netrc", "queue", "sched", "shlex"]
CODE_DATA = {"format": "python", "max_length": 64, "stride": 48, "vocabulary_size": 300}


def signal_at(step):
    callback = {"class_path": "tests.support.resuming.SignalAt", "init_args": {"step": step}}
    return f"--trainer.callbacks+={json.dumps(callback)}"


def results(run, name="all"):
    return json.loads((run / f"{name}_results.json").read_text())


def recipe(name, run, *options):
    where = f"--trainer.default_root_dir={run}"
    quiet = "--trainer.enable_progress_bar=false"
    return ("--config", ROOT / "configs" / f"{name}.yaml", where, quiet, *options)


@pytest.mark.slow
def test_the_text_recipe_learns_and_resumes_exactly_on_two_ranks(tmp_path):
    module = tiny.module(tiny.GPT2 | {"initializer_range": 0.02})
    module._write_export(tmp_path / "base")
    (tmp_path / "text.txt").write_text(" ".join(tiny.WORDS * 20))
    (tmp_path / "prompts.txt").write_text("red green\none\n")
    options = [f"--data.{split}={tmp_path / 'text.txt'}" for split in ("train", "val", "test")]
    options += [f"--model.pretrained={tmp_path / 'base'}", "--model.lr=3e-2", "--data.stride=4"]
    options += ["--data.max_length=16", "--data.batch_size=2", "--data.prompt_length=4"]
    unbroken, broken = (recipe("causal-lm", tmp_path / name, *options) for name in "ab")
    relit("fit", *unbroken, ranks=2)
    relit("fit", *broken, signal_at(11), ranks=2, code=75)
    relit("fit", *broken, ranks=2)
    assert run_state(tmp_path / "b") == run_state(tmp_path / "a")
    assert results(tmp_path / "a")["test_perplexity"] < 2

    prompts = ["--data.format=records", f"--data.predict={tmp_path / 'prompts.txt'}"]
    relit("predict", *unbroken, *prompts, '--model.generation={"max_new_tokens": 2}')
    lines = (tmp_path / "a" / "predict" / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == [" blue river", " two three"]


# Code.


def code_recipe(folder, run):
    model = json.dumps(SMALL | {"position_embedding": False})
    options = [f"--data.{name}={value}" for name, value in CODE_DATA.items()]
    options += [f"--data.train={folder / 'src'}", "--data.val_fraction=0"]
    options += ["--data.test_fraction=0.25", "--trainer.accumulate_grad_batches=2"]
    return recipe("code", folder / run, f"--model.pretrained={model}", "--model.lr=1e-2", *options)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "src").mkdir()
    for name in MODULES:
        shutil.copy(Path(sysconfig.get_path("stdlib"), f"{name}.py"), folder / "src")
    relit("fit", *code_recipe(folder, "run"))
    return folder


def code_data(folder):
    return CausalLMDataModule(folder / "src", test_fraction=0.25, **CODE_DATA)


@pytest.mark.slow
@torch.no_grad()
def test_the_code_recipe_beats_frequency_and_its_export_gives_the_same_ranks(code):
    model = AutoModelForCausalLM.from_pretrained(code / "run" / "model")
    tokenizer = AutoTokenizer.from_pretrained(code / "run" / "model")
    assert model.config.vocab_size == len(tokenizer) == 302
    assert not model.transformer.wpe.weight.any()
    assert model.lm_head.weight is model.transformer.wte.weight

    data, by_kind, by_frequency = code_data(code), {kind: [] for kind in ("", *KINDS)}, []
    trained = (row["input_ids"][row["extended"] :] for row in data.train_dataloader().dataset)
    counts = Counter(token for ids in trained for token in ids if token != tokenizer.unk_token_id)
    commonest = [token for token, _ in counts.most_common(10)]
    for window in data.test_dataloader().dataset:
        ids = window["input_ids"]
        record = as_record(python_nodes((code / "src" / window["name"]).read_bytes()))
        assert window["kinds"] in record["kinds"]
        best = model(torch.tensor([ids])).logits[0].topk(10).indices.tolist()
        for at in range(max(1, window["extended"]), len(ids)):
            found = ids[at] in best[at - 1] and ids[at] != tokenizer.unk_token_id
            score = 100 / (best[at - 1].index(ids[at]) + 1) if found else 0
            by_kind[("", *KINDS)[window["kinds"][at]]].append(score)
            by_frequency.append(100 / (commonest.index(ids[at]) + 1) if ids[at] in commonest else 0)
    scores = results(code / "run")
    overall = sum(map(sum, by_kind.values())) / len(by_frequency)
    assert scores["test_mrr"] == pytest.approx(overall, abs=0.02)
    assert overall > 1.3 * sum(by_frequency) / len(by_frequency)
    expected = {f"test_mrr_{k}": sum(v) / len(v) for k, v in by_kind.items() if k and v}
    assert len(expected) > 8
    assert {k: v for k, v in scores.items() if "mrr_" in k} == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_a_built_vocabulary_survives_a_resume(code):
    arguments = code_recipe(code, "broken")
    relit("fit", *arguments, signal_at(5), code=75)
    refusal = relit("fit", *arguments, "--data.vocabulary_size=200", code=1)
    assert "vocabulary_size was 300 and is now 200" in refusal
    relit("fit", *arguments)
    assert run_state(code / "broken") == run_state(code / "run")


@pytest.mark.slow
def test_a_built_vocabulary_comes_with_the_weights_wherever_they_go(code, tmp_path):
    held_out = {row["name"] for row in code_data(code).test_dataloader().dataset}
    files = [str(code / "src" / name) for name in sorted(held_out)]
    expected = pytest.approx(results(code / "run")["test_mrr"], abs=0.02)

    # No training data is given below, so nothing can build the vocabulary again.
    run = Path(shutil.copytree(code / "run", tmp_path / "run"))
    (run / "test_results.json").unlink()
    only_test = ["--data.train=null", "--data.test_fraction=0", f"--data.test={json.dumps(files)}"]
    relit("test", "--config", run / "config.yaml", f"--trainer.default_root_dir={run}", *only_test)
    assert results(run, "test")["test_mrr"] == expected

    checkpoint = max((run / "checkpoints").glob("*.ckpt"))
    from_weights = CausalLMModule(SMALL)
    from_weights.load_state_dict(torch.load(checkpoint)["state_dict"])
    exported = CausalLMModule(run / "model")
    for module in (CausalLMModule.load_from_checkpoint(checkpoint), exported, from_weights):
        data = CausalLMDataModule(test=files, **CODE_DATA)
        assert tiny.trainer(tmp_path).test(module, data, verbose=False)[0]["test_mrr"] == expected
    assert len(exported.generate(["Module Assign"], max_new_tokens=3)[0].split()) <= 3

    # Trained on, the export keeps its vocabulary and stays without positions.
    vocabulary = exported.tokenizer.get_vocab()
    other_data = CausalLMDataModule(files, test=files, **CODE_DATA)
    tiny.trainer(tmp_path, max_steps=1).fit(exported, other_data)
    assert exported.tokenizer.get_vocab() == vocabulary
    assert not exported.model.transformer.wpe.weight.any()
    with pytest.raises(RelitError, match="vocabulary is not the one that this data builds"):
        tiny.trainer(tmp_path).test(CausalLMModule(SMALL), other_data, ckpt_path=checkpoint)
    with pytest.raises(RelitError, match="no train data to build one from"):
        tiny.trainer(tmp_path).test(CausalLMModule(SMALL), data)


def test_a_finished_run_gives_a_fresh_module_its_vocabulary(tmp_path):
    (tmp_path / "a.py").write_text("x = f.g(1)")
    modules = [CausalLMModule(SMALL), CausalLMModule(SMALL)]
    for module in modules:
        data = CausalLMDataModule(tmp_path / "a.py", format="python")
        library.fit(tiny.trainer(tmp_path / "run", max_steps=1), module, data)
    first, second = (module.generate(["Module"], max_new_tokens=4) for module in modules)
    assert first == second and modules[1].model.config.vocab_size == 14


# Music.


def notes_of(score):
    return [(note.time, note.pitch) for track in score.tracks for note in track.notes]


@pytest.mark.slow
def test_the_music_recipe_writes_midi_files_that_open_again(tmp_path, shared_data):
    pieces = tmp_path / "midi"
    pieces.mkdir()
    for path in (shared_data / "midi").iterdir():
        score = Score(path)
        score.clip(0, 24 * score.ticks_per_quarter).dump_midi(pieces / path.name)
    # Wide enough to learn that a note is a pitch, a velocity and a duration, in that order.
    model = json.dumps(SMALL | {"n_embd": 64})
    options = [f"--model.pretrained={model}", "--model.lr=5e-3", "--data.batch_size=4"]
    options += [f"--data.train={pieces}", "--data.max_length=64", "--data.prompt_length=40"]
    sampling = {"do_sample": True, "top_k": 15, "max_new_tokens": 80, "min_new_tokens": 80}
    options += [f"--model.generation={json.dumps(sampling)}", "--trainer.max_epochs=10"]
    relit("fit", *recipe("music", tmp_path / "run", *options))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert results(tmp_path / "run")["test_perplexity"] < len(tokenizer) / 3

    line = json.loads((tmp_path / "run" / "test" / "predictions.jsonl").read_text())
    assert len(line["prompt"].split()) == 39 and len(line["prediction"].split()) == 80
    stem = tmp_path / "run" / "test" / "midi" / f"0000-{Path(line['name']).stem}"
    prompt, new, both = (Score(f"{stem}-{p}.mid") for p in ("prompt", "continuation", "both"))
    assert prompt.note_num() and new.note_num() >= 5
    assert set(notes_of(prompt)) < set(notes_of(both))
    pitches = {pitch for _, pitch in notes_of(Score(pieces / line["name"]))}
    assert {pitch for _, pitch in notes_of(prompt)} <= pitches

    # The export knows how its pieces were read.
    module = CausalLMModule(tmp_path / "run" / "model", generation={"max_new_tokens": 4})
    one_piece = {"predict": pieces / line["name"], "format": "midi", "prompt_length": 40}
    tiny.trainer(tmp_path).predict(module, CausalLMDataModule(**one_piece))
    again = tmp_path / "predict" / "midi" / f"{stem.name}-prompt.mid"
    assert again.read_bytes() == Path(f"{stem}-prompt.mid").read_bytes()
    with pytest.raises(RelitError, match="MIDI vocabulary was made with"):
        other = CausalLMDataModule(**one_piece, midi={"tokenization": "REMI"})
        tiny.trainer(tmp_path).predict(module, other)


def scale(path, pitches):
    score, track = Score(8), Track()
    track.notes.extend([Note(8 * at, 8, pitch, 64) for at, pitch in enumerate(pitches)])
    score.tracks.append(track)
    score.dump_midi(path)


def test_pieces_stay_whole_in_a_split_and_losses_are_reported(tmp_path, caplog):
    for number in range(4):
        scale(tmp_path / f"{number}.mid", [60 + number] * 10 + [3])
    (tmp_path / "broken.MID").write_bytes(b"not music")
    data = CausalLMDataModule(tmp_path, format="midi", test_fraction=0.25, max_length=16)
    data.setup("fit")
    seen = []
    for loader in (data.train_dataloader(), data.test_dataloader()):
        rows = [data._tokenizer.convert_ids_to_tokens(row["input_ids"]) for row in loader.dataset]
        assert all(row[0] == "<s>" for row in rows) and rows[-1][-1] == "</s>"
        seen.append({word for row in rows for word in row if word.startswith("Pitch")})
    assert [len(pitches) for pitches in seen] == [3, 1] and not seen[0] & seen[1]
    assert "broken.MID: " in caplog.text and "outside the MIDI vocabulary: 3" in caplog.text


@pytest.mark.parametrize("tokenization", ["TSD", "REMI", "MIDILike"])
def test_a_piece_comes_back_and_any_sequence_can_be_written(tmp_path, tokenization):
    scale(tmp_path / "a.mid", range(60, 72))
    codec = MidiCodec({"tokenization": tokenization, "beat_res": {"0_4": 8}})
    text, lost = codec.read((tmp_path / "a.mid").read_bytes())
    back = Score.from_midi(codec.write(text)).resample(8)
    assert lost == 0 and notes_of(back) == notes_of(Score(tmp_path / "a.mid"))
    tokenizer, generator = codec.tokenizer(), torch.Generator().manual_seed(0)
    for length in (0, 1, 3, *[300] * 20):
        ids = torch.randint(len(tokenizer), (length,), generator=generator).tolist()
        noise = codec.write(tokenizer.decode(ids, skip_special_tokens=True))
        assert Score.from_midi(noise).note_num() <= length


def test_a_misspelt_midi_option_is_refused():
    with pytest.raises(RelitError, match=r"midi\.use_tempo is not an option"):
        MidiCodec({"use_tempo": True})
