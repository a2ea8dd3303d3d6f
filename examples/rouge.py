"""The ROUGE of a file that generate.py has written. It needs: pip install rouge-score

    python generate.py runs/tldr --prompts valid.jsonl --out answers.jsonl --max-new-tokens 40
    python examples/rouge.py answers.jsonl

Each "completion" is scored against its record's "target", by the stemmed F1.
"""

import json
import statistics
from pathlib import Path

import tyro
from rouge_score.rouge_scorer import RougeScorer


def main(answers: Path, /) -> None:
    """Print the means with their standard errors."""
    if not answers.is_file():
        raise SystemExit(f"error: there is no file {answers}; generate.py --prompts writes one.")
    records = [json.loads(line) for line in answers.read_bytes().splitlines()]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    scores = [scorer.score(record["target"], record["completion"]) for record in records]
    for name in scores[0]:
        values = [100 * score[name].fmeasure for score in scores]
        error = statistics.pstdev(values) / max(len(values) - 1, 1) ** 0.5
        print(f"{name}: {statistics.mean(values):.1f} +- {error:.1f}")
    print(f"words: {statistics.mean(len(r['completion'].split()) for r in records):.0f}")


if __name__ == "__main__":
    tyro.cli(main)
