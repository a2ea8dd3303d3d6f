"""Score a model on any task of lm-evaluation-harness. It needs: pip install lm-eval

    python examples/harness.py runs/RUN@2000 --tasks hellaswag gsm8k --num-fewshot 5

The model is any name that --init takes. Prompts are tokenized and truncated as in
`lm_eval --model hf`, so the scores are the same.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import jax
import lm_eval
import tyro
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, make_table

import generate
import model
import utils
from config import Config, UserError
from plaintrain.hf.generation_config import GENERATION
from plaintrain.inputs.tokenizer import with_special_token_ids
from plaintrain.runs.scores import Scorer
from plaintrain.system import console


class Model(TemplateLM):
    """The three kinds of request that the harness makes of a model."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        params, self.net, tokenizer = generate.weights(name)
        if self.net.image_size:
            raise UserError("the harness gives no images, and this model needs one.")
        self.words = with_special_token_ids(tokenizer)
        self.backend = "seq2seq" if self.net.encoder_layers else "causal"
        mesh = utils.make_mesh()
        params = jax.device_put(
            params, utils.shardings(model.param_table(self.net), self.net, mesh)
        )
        length = min(self.net.max_positions, 2048)  # With the batch size, the tokens in a batch.
        cfg = Config(model=self.net, batch_size=mesh.size, seq_len=length, precision="fp32")
        self.scorer = Scorer(cfg, mesh, tokenizer, params, gives_bos=False)

    @cached_property
    def generator(self) -> generate.Model:
        return generate.load(self.name)

    @property
    def eot_token_id(self) -> int:
        return self.words.eos

    @property
    def prefix_token_id(self) -> int:
        return self.words.bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids = self.words.backend.encode(string).ids
        if add_special_tokens is False or ids[:1] == [self.words.bos]:
            return ids
        if self.net.encoder_layers:
            return [self.words.bos, *ids, self.words.eos]
        return self.words.with_bos(ids)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _, context, continuation in requests:
            if not 0 < len(continuation) <= self.net.max_positions:
                raise UserError(f"the model cannot score an answer of {len(continuation)} tokens.")
            room = self.net.max_positions
            if not self.net.encoder_layers:  # The last token is only a target.
                room += 1 - len(continuation)
            pairs.append((context[-room:], continuation))
        lengths = (len(a) if self.net.encoder_layers else len(a + b) - 1 for a, b in pairs)
        generate.warn_if_past_training(self.words, max(lengths, default=0))
        results: Any = self.scorer.likelihoods(pairs, stop=lambda: False)
        return [(log_prob, wrong == 0) for log_prob, wrong in results.tolist()]

    def loglikelihood_rolling(self, requests: list, **_: Any) -> list[float]:
        totals = []
        for request in requests:
            ids = self.tok_encode(*request.args)
            windows = get_rolling_token_windows(ids, self.words.bos, self.net.max_positions, 1)
            results = self._loglikelihood_tokens(
                [(None, *make_disjoint_window(w)) for w in windows]
            )
            totals.append(sum(log_prob for log_prob, _ in results))
        return totals

    def _generate(self, texts: list[str], options: dict) -> list[str]:
        """Answer prompts that have the same generation `options`."""
        options = dict(normalize_gen_kwargs(options, 256))
        new_tokens = options.pop("max_gen_toks")
        stops = options.pop("until")
        if not options.pop("do_sample"):
            options["temperature"] = 0.0
        if unknown := options.keys() - GENERATION.keys():
            raise UserError(f"this task needs {', '.join(unknown)}, which generate.py lacks.")
        room = self.net.max_positions - (0 if self.net.encoder_layers else new_tokens)
        if room <= 0:
            raise UserError(f"this task generates {new_tokens} tokens, too many for the model.")
        prompts = [self.tok_encode(text)[-room:] or [self.words.bos] for text in texts]
        limits = [new_tokens] * len(prompts)
        if self.net.encoder_layers:  # The harness adds the length of the source here too.
            limits = [min(len(ids) + new_tokens - 1, room) for ids in prompts]
        settings = {GENERATION[key]: value for key, value in options.items()}
        decoding = replace(self.generator.decoding, **settings, max_new_tokens=max(limits))
        outputs = generate.continuations(replace(self.generator, decoding=decoding), prompts)
        last_is_forced = decoding.forced_eos is not None
        answers = (
            ids[: limit - last_is_forced] for ids, limit in zip(outputs, limits, strict=True)
        )
        return [
            postprocess_generated_text(self.words.backend.decode(ids), stops, None)
            for ids in answers
        ]

    def generate_until(self, requests: list, **_: Any) -> list[str]:
        groups = defaultdict(list)
        for number, request in enumerate(requests):
            groups[repr(request.args[1])].append(number)
        answers: dict[int, str] = {}
        for numbers in groups.values():
            texts = [requests[number].args[0] for number in numbers]
            answers.update(
                zip(numbers, self._generate(texts, requests[numbers[0]].args[1]), strict=True)
            )
        return [answers[number] for number in range(len(requests))]


def main(
    name: str,
    /,
    tasks: list[str],
    num_fewshot: int | None = None,
    limit: int | None = None,
    include_path: str | None = None,
) -> None:
    """Print the harness's table of scores.

    Args:
        name: A run, RUN@STEP, a Hugging Face folder or a hub name.
        tasks: The names of tasks.
        num_fewshot: Examples before each question. By default, the task's own number.
        limit: Score only so many questions of each task.
        include_path: A folder with tasks of your own.
    """
    manager = TaskManager(include_path=include_path)
    tasks = ",".join(tasks).split(",")
    if unknown := [task for task in tasks if not manager.match_tasks([task])]:
        raise UserError(f"the harness has no task {unknown[0]}; `lm_eval ls tasks` lists them.")
    results = lm_eval.simple_evaluate(
        Model(name),
        tasks=manager.match_tasks(tasks),
        num_fewshot=num_fewshot,
        limit=limit,
        task_manager=manager,
    )
    print(make_table(results))


if __name__ == "__main__":
    with console.command():
        tyro.cli(main)
