"""Compare runs' translations and BLEU with transformers' `generate`, one sentence at a time.

    python benchmarks/one_at_a_time.py test.en.gz test.de.gz saved.json --beams 4 --runs runs/a

The slow translations are kept in saved.json, and reused if it exists.
"""

import argparse
import gzip
import json
from pathlib import Path

import sacrebleu

MODEL = "google-t5/t5-small"
PREFIX = "translate English to German: "


def lines(path: Path, count: int | None) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [line.strip() for line in file][:count]


def translate(sources: list[str], beams: int) -> list[str]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    translations = []
    for source in sources:
        inputs = tokenizer(PREFIX + source, return_tensors="pt")
        (ids,) = model.generate(**inputs, num_beams=beams, max_new_tokens=128)
        translations.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    return translations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sources", "targets", "saved"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--count", type=int, help="use only the first sentences")
    parser.add_argument("--runs", type=Path, nargs="*", default=[], help="made by `relit test`")
    options = parser.parse_args()
    if not options.saved.exists():
        translations = translate(lines(options.sources, options.count), options.beams)
        options.saved.write_text(json.dumps(translations))
    expected = json.loads(options.saved.read_text())
    bleu = sacrebleu.corpus_bleu(expected, [lines(options.targets, len(expected))]).score
    print(f"one at a time: {len(expected)} sentences, BLEU {bleu:.4f}")
    for run in options.runs:
        with (run / "test" / "predictions.jsonl").open(encoding="utf-8") as file:
            found = [json.loads(line)["prediction"].strip() for line in file]
        equal = sum(a == b for a, b in zip(found, expected, strict=True))
        reported = json.loads((run / "test_results.json").read_text())["test_bleu"]
        print(f"{run}: {equal} equal, BLEU {reported:.4f}")


if __name__ == "__main__":
    main()
