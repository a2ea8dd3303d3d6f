"""The ROUGE of a file that generate.py has written. It needs: pip install rouge-score

    python generate.py runs/tldr --prompts valid.jsonl --out answers.jsonl --max-new-tokens 40
    python examples/rouge.py answers.jsonl

Each "completion" gets its best F1 against the record's "references", or else against its target.
"""

import statistics
import sys
import unicodedata
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import regex
import tyro
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from plaintrain.inputs import fields, prompt_files, readers
from plaintrain.inputs.files import File
from plaintrain.settings import UserError
from plaintrain.system import console

METRICS = ["rouge1", "rouge2", "rougeL"]
ENGLISH = DefaultTokenizer(use_stemmer=True)  # The standard one drops all letters but a to z.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
WORD = regex.compile(
    rf"(?V1)[{UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED}]+"
)


class AnyScript:
    """Split any text into words. In a script without spaces, each character is a word."""

    def tokenize(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFKC", text).casefold().replace("ʼ", "'")
        return [
            ENGLISH.tokenize(word)[0] if word.isascii() else word for word in WORD.findall(text)
        ]


def ascii_share(texts: list[str]) -> float:
    """Return the share of the letters in `texts` that the standard tokenizer keeps."""
    return statistics.mean(
        [letter.isascii() for text in texts for letter in text if letter.isalpha()] or [1]
    )


def main(answers: Path, /, target_field: str | None = None) -> None:
    """Print the mean scores with their standard errors.

    Args:
        answers: The --out of generate.py.
        target_field: The field that holds the reference, or a list of them.
    """

    def read(record: dict) -> tuple[list[str], str]:
        if not fields.has(record, "completion"):
            raise UserError("there is no 'completion'; generate.py --prompts writes it.")
        return prompt_files.references(record, target_field), fields.text_of(record, "completion")

    pairs = [
        pair for _, pair in readers.read(File(answers), readers.Reading([["completion"]]), read)
    ]
    if not pairs:
        raise UserError(f"there is no answer in {answers}.")
    is_english = ascii_share([text for references, _ in pairs for text in references]) >= 0.99
    scores = []
    for references, completion in pairs:
        is_standard = (
            is_english and min(ascii_share([text]) for text in [*references, completion]) > 0.8
        )
        scorer = RougeScorer(METRICS, tokenizer=ENGLISH if is_standard else AnyScript())
        scores.append(scorer.score_multi(references, completion))
    for name in METRICS:
        values = [100 * score[name].fmeasure for score in scores]
        error = statistics.pstdev(values) / max(len(values) - 1, 1) ** 0.5
        print(f"{name}: {statistics.mean(values):.1f} +- {error:.1f}")
    print(f"words: {statistics.mean(len(completion.split()) for _, completion in pairs):.0f}")


if __name__ == "__main__":
    with console.command():
        tyro.cli(main)
