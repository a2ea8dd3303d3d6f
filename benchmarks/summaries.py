"""ROUGE-1 of the summaries that models generate for a file of pairs.

    python -m benchmarks.summaries valid.jsonl facebook/bart-base runs/tldr

Each model decodes by its own settings. A summary is scored against the record's "target".
"""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import tyro
from rouge_score.rouge_scorer import RougeScorer

import generate


def report(label: str, records: list[dict[str, str]], summaries: list[str]) -> None:
    scorer = RougeScorer(["rouge1"], use_stemmer=True)
    scores = [
        100 * scorer.score(record["target"], summary)["rouge1"].fmeasure
        for record, summary in zip(records, summaries, strict=True)
    ]
    error = statistics.stdev(scores) / len(scores) ** 0.5
    words = statistics.mean(len(summary.split()) for summary in summaries)
    print(
        f"{label}: ROUGE-1 {statistics.mean(scores):.1f} +- {error:.1f}, {words:.0f} words",
        flush=True,
    )


def main(pairs: Path, models: list[str], /, max_new_tokens: int = 40) -> None:
    """Print each model's mean F1, with its standard error.

    Args:
        pairs: A .jsonl with the fields source and target.
        models: Finished runs, folders or hub names.
        max_new_tokens: The longest summary.
    """
    records = [json.loads(line) for line in pairs.read_text("utf-8").splitlines()]
    records.sort(key=lambda record: len(record["source"]))  # for less padding
    sources = [record["source"] for record in records]
    for name in models:
        model = generate.load(name)
        model = replace(model, decoding=replace(model.decoding, max_new_tokens=max_new_tokens))
        batches = (sources[start : start + 10] for start in range(0, len(sources), 10))
        report(name, records, [text for some in batches for text in generate.complete(model, some)])


if __name__ == "__main__":
    tyro.cli(main)
