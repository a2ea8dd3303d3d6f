"""Train a small Florence to name Fashion-MNIST's pictures, and count the names that it gets right.

    python -m benchmarks.captioning fashion_mnist/ runs/fashion --picture docs/fashion.png

The first folder has train.npz and valid.npz, each with the arrays images, labels and names. The
run holds out a part of train.npz to choose its best step, so valid.npz is only used here.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from PIL import Image

import generate
import train


def write_folder(arrays: Path, folder: Path) -> tuple[list[Path], list[str]]:
    """Each picture as a PNG, with its class's name in a .txt beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    loaded = np.load(arrays)
    names = loaded["names"][loaded["labels"]].tolist()
    pictures = [folder / f"{number:04}.png" for number in range(len(names))]
    for path, pixels, name in zip(pictures, loaded["images"], names, strict=True):
        Image.fromarray(pixels).save(path)
        path.with_suffix(".txt").write_text(name)
    return pictures, names


def captions_of(model: generate.Model, pictures: list[Path]) -> list[str]:
    batches = [pictures[start : start + 100] for start in range(0, len(pictures), 100)]
    return [
        text
        for some in batches
        for text in generate.complete(model, ["<CAPTION>"] * len(some), some)
    ]


def draw(pictures: list[Path], names: list[str], guesses: list[str], file: Path) -> None:
    figure = Figure(figsize=(8, 3.7), layout="constrained")
    for axes, path, name, guess in zip(
        figure.subplots(3, 8).flat, pictures, names, guesses, strict=False
    ):
        axes.imshow(Image.open(path), cmap="gray")
        title, colour = (
            (guess, "black") if guess == name else (f"{guess}\n(is: {name})", "firebrick")
        )
        axes.set_title(title, fontsize=8, color=colour)
        axes.set_axis_off()
    figure.savefig(file, dpi=100)


def main(arrays: Path, work: Path, /, picture: Path | None = None) -> None:
    """Print the share of exact names, with the right pictures and with shuffled ones.

    Args:
        arrays: The folder of the .npz files.
        work: A folder for the pictures and the run.
        picture: Where to save the first 24 held-out pictures with their generated names.
    """
    write_folder(arrays / "train.npz", work / "train")
    start = time.perf_counter()
    train.main(
        ["--preset", "florence_tiny", "--data", str(work / "train"), "--out", str(work / "run")]
    )
    print(f"Training took {(time.perf_counter() - start) / 60:.1f} minutes.")

    pictures, names = write_folder(arrays / "valid.npz", work / "valid")
    model = generate.load(str(work / "run"))
    model = replace(model, decoding=replace(model.decoding, beams=3, max_new_tokens=12))
    guesses = captions_of(model, pictures)
    shuffled = [pictures[n] for n in np.random.default_rng(0).permutation(len(pictures))]
    for label, texts in ("right", guesses), ("shuffled", captions_of(model, shuffled)):
        print(f"Exact names with the {label} pictures: {np.mean(np.equal(texts, names)):.1%}")
    if picture:
        draw(pictures, names, guesses, picture)


if __name__ == "__main__":
    tyro.cli(main)
