"""Windows, token ids and syntax trees, as the causal DataModule reads them."""

import ast
import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from relit import RelitError
from relit.datamodules import CausalLMDataModule
from relit.datamodules.text.syntax_trees import KINDS, as_record, py150_nodes, python_nodes
from relit.datamodules.text.token_windows import windows
from relit.tasks.vocabulary import prompt_ids
from tests.support import tiny_causal as tiny

CALL = "Module Assign NameStore x Call AttributeLoad NameLoad f attr g Num 1"
CALL_TREE = [
    {"type": "Module", "children": [1]},
    {"type": "Assign", "children": [2, 3]},
    {"type": "NameStore", "value": "x"},
    {"type": "Call", "children": [4, 7]},
    {"type": "AttributeLoad", "children": [5, 6]},
    {"type": "NameLoad", "value": "f"},
    {"type": "attr", "value": "g"},
    {"type": "Num", "value": "1"},
]


def examples(source, **options):
    data = CausalLMDataModule(source, **options)
    return [(row["input_ids"], row["extended"]) for row in data.train_dataloader().dataset]


def words(source):
    return as_record(python_nodes(source.encode()))["text"]


def test_1700_tokens_make_three_windows_with_1699_targets():
    ids = list(range(1700))
    data = CausalLMDataModule([{"tokens": ids}], max_length=1000, stride=500)
    (batch,) = data.train_dataloader()
    assert batch["step_counts"]["loss"] == 1699
    expected = [(ids[:1000], 0), (ids[500:1500], 500), (ids[700:], 800)]
    assert examples([{"tokens": ids}], max_length=1000, stride=500) == expected


def test_windows_score_every_token_but_the_first_once():
    rng = random.Random(0)
    for _ in range(500):
        tokens, length = rng.randint(2, 60), rng.randint(2, 20)
        cut = list(windows(tokens, length, rng.randint(1, length - 1)))
        scored = [at for w in cut for at in range(w.start + max(1, w.extended), w.stop)]
        assert scored == list(range(1, tokens))
        assert {w.stop - w.start for w in cut} == {min(tokens, length)}


def test_a_records_own_extended_is_obeyed():
    record = {"tokens": list(range(10)), "extended": 5}
    assert examples([record], max_length=4, stride=3) == [([3, 4, 5, 6], 2), ([6, 7, 8, 9], 1)]


def test_what_gives_no_target_is_counted(caplog):
    assert examples([{"tokens": []}, {"tokens": [3]}, {"tokens": [3, 4]}]) == [([3, 4], 0)]
    assert "blank records were skipped: 1" in caplog.text
    assert "no token to predict were skipped: 1" in caplog.text


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_bytes_take_the_stated_dtype_and_arrays_their_own(tmp_path, dtype):
    ids = [1, 40000, 7]
    parquet.write_table(pa.table({"t": [np.array(ids, dtype).tobytes()]}), tmp_path / "a.parquet")
    options = {"token_dtype": dtype, "columns": {"tokens": "t"}}
    assert examples(tmp_path / "a.parquet", **options) == [(ids, 0)]
    arrays = [{"t": np.array(ids, np.int32)}, {"t": torch.tensor(ids)}]
    assert examples(arrays, **options) == [(ids, 0)] * 2


def test_a_changed_dtype_is_not_served_from_the_cache():
    source = [{"tokens": np.array([1, 2], np.int32).tobytes()}]
    assert examples(source, token_dtype="int32") == [([1, 2], 0)]
    assert examples(source, token_dtype="uint16") == [([1, 0, 2, 0], 0)]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"tokens": [1, 17]}, {}, "item 1: token 1 has the id 17, outside .* vocabulary of 17"),
        ({"tokens": [1, -100]}, {}, "id -100"),
        ({"tokens": b"\1\0\2\0"}, {}, r"item 1: 'tokens' is raw bytes; set data\.token_dtype"),
        ({"tokens": b"\1\0\2"}, {"token_dtype": "uint16"}, "3 bytes"),
        ({"tokens": [1.5, 2]}, {}, "whole numbers"),
        ({"tokens": ["a", "b"]}, {}, "whole numbers"),
        ({"tokens": [[1], [2, 3]]}, {}, "flat list"),
        ({"tokens": [1, 2], "extended": -1}, {}, "'extended' must be"),
        ({"body": "red"}, {}, r"'text' or 'tokens' \(it has: body\)"),
        ({"text": "red"}, {"max_length": 17}, "the model reads only 16"),
        ({"text": "red"}, {"stride": 16}, "stride must be from 1 to below max_length 16"),
        ({"text": "red"}, {"format": "python"}, "must name files or folders"),
    ],
)
def test_bad_input_is_named(tmp_path, record, options, message):
    with pytest.raises(RelitError, match=message):
        tiny.trainer(tmp_path).test(tiny.module(), CausalLMDataModule(test=[record], **options))


def test_text_ends_with_one_end_token_and_a_prompt_with_none():
    plain, ending = tiny.tokenizer(), tiny.tokenizer()
    ending.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<unk> $A <end>", special_tokens=[("<end>", 0), ("<unk>", 1)]
    )
    assert examples(["red green"], tokenizer=plain) == [([2, 3, 0], 0)]
    assert examples(["red green"], tokenizer=plain, add_eos=False) == [([2, 3], 0)]
    assert examples(["red green"], tokenizer=ending) == [([1, 2, 3, 0], 0)]
    assert prompt_ids(ending, ["red", "red <end>"]) == [[1, 2], [1, 2, 0]]
    with pytest.raises(RelitError, match="there is no tokenizer"):
        examples(["red green"])


def test_a_document_is_one_sequence_however_it_was_saved(tmp_path):
    (tmp_path / "a.txt").write_text("red\n\ngreen\n")
    (tmp_path / "B.TXT.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfred\r\n\r\ngreen\r\n"))
    options = {"format": "documents", "tokenizer": tiny.tokenizer()}
    assert examples(tmp_path, **options) == [([2, 3, 0], 0)] * 2


def test_a_collator_may_pad_on_the_right_only():
    def batch(side):
        tokenizer = tiny.tokenizer()
        tokenizer.padding_side = side
        collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
        data = CausalLMDataModule(test=["red", "red green"], tokenizer=tokenizer, collator=collator)
        return next(iter(data.test_dataloader()))

    assert batch("right")["input_ids"].tolist() == [[2, 0, 0], [2, 3, 0]]
    with pytest.raises(RelitError, match="pad on the right"):
        batch("left")


# Syntax trees.


def test_source_and_py150_give_the_same_words():
    from_tree = as_record(py150_nodes(CALL_TREE))
    assert from_tree == as_record(python_nodes(b"x = f.g(1)")) and from_tree["text"] == CALL
    kinds = zip(CALL.split(), from_tree["kinds"], strict=True)
    assert {word: KINDS[kind - 1] for word, kind in kinds if kind} == {
        "Assign": "assign",
        "x": "name",
        "Call": "call",
        "f": "name",
        "g": "attribute",
        "1": "number",
    }


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a + 2.5", "Expr BinOpAdd NameLoad a Num 2.5"),
        ("1 < a <= None", "Expr CompareLtLtE Num 1 NameLoad a NameLoad None"),
        ("if a: pass\nelse: break", "If NameLoad a body Pass orelse Break"),
        (
            "def f(p): return 'a, b'",
            "FunctionDef f arguments args NameParam p body Return Str a,%20b",
        ),
        ("from ..a import b as c", "ImportFrom ..a alias b identifier c"),
        ("f('', k='<unk>')", "Expr Call NameLoad f Str <empty> keyword k Str %3Cunk%3E"),
        ("u'\\ud800\\n'", "Expr Str %ED%A0%80%0A"),
    ],
)
def test_python_3_is_written_in_py150s_terms(source, expected):
    assert words(source) == f"Module {expected}"


def test_no_name_or_constant_of_a_real_module_is_lost():
    with open(random.__file__, "rb") as file:  # noqa: PTH123
        source = file.read()
    nodes = list(python_nodes(source))
    walked = list(ast.walk(ast.parse(source)))
    for prefix, kinds in (("attr", ast.Attribute), ("NameParam", ast.arg), ("Call", ast.Call)):
        assert sum(n == prefix for n, _ in nodes) == sum(isinstance(n, kinds) for n in walked) > 0
    record = as_record(nodes)
    assert len(record["text"].split()) == len(record["kinds"])


def test_deep_trees_do_not_overflow_the_stack():
    chain = [{"type": "UnaryOpNot", "children": [at + 1]} for at in range(20_000)]
    assert len(list(py150_nodes([*chain, {"type": "Num", "value": 1}]))) == 20_001
    assert words("+".join("a" * 1500)).count("BinOpAdd") == 1499


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('[{"type": "A", "children": [0]}]', "child 0 is not a node, or is reached twice"),
        ('[{"type": "A", "children": [5]}]', "child 5 is not a node"),
        ('[{"type": "A"}, {"type": "B"}]', "node 1 cannot be reached"),
        ('[{"value": "A"}]', "node 0 needs a 'type'"),
        ('{"type": "A"}', "a JSON list of nodes"),
        ('[{"type": "A"', "one JSON list a line"),
    ],
)
def test_a_bad_tree_is_named(tmp_path, line, message):
    (tmp_path / "trees.json").write_text(f"{json.dumps(CALL_TREE)}\n{line}\n")
    with pytest.raises(RelitError, match=f"trees.json, line 2: .*{message}"):
        examples(tmp_path / "trees.json", format="py150")


def test_files_that_do_not_parse_are_counted_and_named_at_every_start(tmp_path, caplog):
    files = {
        "plain.py": b"x = 'caf\xc3\xa9'\n",
        "windows.PY": b"\xef\xbb\xbfx = 'caf\xc3\xa9'\r\n",
        "latin.py": b"# coding: latin-1\nx = 'caf\xe9'\n",
        "old.py": b"\nprint 'hello'\n",
        "nul.py": b"x\0",
        "deep.py": b"+".join([b"a"] * 100_000),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for _ in ("read", "cached"):
        caplog.clear()
        first, *others = examples(tmp_path, format="python")
        assert others == [first] * 2
        assert "files that do not parse were skipped: 3" in caplog.text
        assert all(f"{name}.py: " in caplog.text for name in ("old", "nul", "deep"))
    with pytest.raises(RelitError, match=r"has no records.*old\.py.*line 2"):
        examples(tmp_path / "old.py", format="python")


def test_the_vocabulary_is_the_training_splits_commonest_words(tmp_path):
    for number in range(10):
        (tmp_path / f"{number}.py").write_text(f"only{number} = shared\nshared\nshared")
    data = CausalLMDataModule(tmp_path, format="python", test_fraction=0.3)
    (batch,) = data.test_dataloader()
    assert sum(word.startswith("only") for word in data._tokenizer.get_vocab()) == 7
    expected = "Module Assign NameStore <unk> NameLoad shared" + " Expr NameLoad shared" * 2
    assert data._tokenizer.batch_decode(batch["input_ids"]) == [expected] * 3

    small = CausalLMDataModule(tmp_path, format="python", vocabulary_size=3)
    small.setup("fit")
    assert set(small._tokenizer.get_vocab()) == {"<pad>", "<unk>", "NameLoad", "shared", "Expr"}


def test_the_pieces_of_a_word_share_its_kind(tmp_path):
    pieces = ["<unk>", "</s>", "Module", "Expr", "NameLoad", "ab", "##cd"]
    backend = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    (tmp_path / "a.py").write_text("abcd\nab")
    data = CausalLMDataModule(test=tmp_path, format="python", tokenizer=tokenizer)
    (batch,) = data.test_dataloader()
    name = KINDS.index("name") + 1
    assert batch["input_ids"].tolist() == [[2, 3, 4, 5, 6, 3, 4, 5, 1]]
    assert batch["kinds"].tolist() == [0, 0, name, name, 0, 0, name, 0]


@pytest.mark.parametrize("file_format", ["documents", "python", "py150"])
def test_files_give_the_same_scores_when_streamed(tmp_path, file_format):
    (folder := tmp_path / "data").mkdir()
    (folder / "broken.py").write_text("print 'red'")
    for number, text in enumerate(tiny.texts(3, longest=20)):
        (folder / f"{number}.txt").write_text(text)
        (folder / f"{number}.py").write_text(text.replace(" ", "."))
        trees = ([{"type": "attr", "value": word}] for word in text.split())
        (folder / f"{number}.json").write_text("\n".join(map(json.dumps, trees)))
    results = []
    for streaming in (False, True):
        options = {"streaming": streaming, "shard_cache_dir": tmp_path / "shards", "batch_size": 2}
        data = CausalLMDataModule(test=folder, format=file_format, **options)
        (scores,) = tiny.trainer(tmp_path).test(tiny.module(), data, verbose=False)
        results.append({k: v for k, v in scores.items() if not k.endswith(("runtime", "second"))})
    assert results[0] == pytest.approx(results[1]) and results[0]["test_mrr"] > 0
