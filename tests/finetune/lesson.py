"""One small fine-tuning task, and what a plain loop in one process makes of it."""

import datetime
import itertools
import json
from functools import cached_property

import torch
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import RandomSampler

from sp_train.data import DataOptions, load_processor, prepare_data
from tests.support.processors import save_tiny_model

# 11 rows in steps of 4: each epoch ends on a short step, which no number of groups but one divides.
ROWS, BATCH, EPOCHS, STEPS = 11, 4, 2, 6
# A large epsilon keeps Adam from magnifying rounding. A large decay shows a parameter in the wrong group.
RATE, EPSILON, DECAY = 1e-2, 1e-3, 0.5


def in_turn(choices):
    """Another one each day, so that all are tried and a run stays short. The test's id names it."""
    return choices[datetime.date.today().toordinal() % len(choices)]


def write_chats(path, rows=ROWS, media=None):
    """Rows of unequal lengths and label counts. `media` is None, "image" or "video"."""
    for index in range(4 if media else 0):
        noise = torch.randint(256, (24, 32, 3), generator=torch.Generator().manual_seed(index), dtype=torch.uint8)
        Image.fromarray(noise.numpy()).save(path.parent / f"{index}.png")
    with path.open("w") as file:
        for row in range(rows):
            turns = {"user": f"Count to {row + 1}.", "assistant": " ".join(map(str, range(1, row + 2)))}
            line = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
            if media == "image":
                line["images"] = [f"{row % 4}.png", f"{(row + 1) % 4}.png"]
            if media == "video":
                line["videos"] = [[f"{index}.png" for index in range(4)]]
            file.write(json.dumps(line) + "\n")
    return path


class Lesson:
    def __init__(self, folder):
        """It takes the model and the data that `folder` has, if any."""
        self.model, self.data = str(folder / "model"), folder / "chats.jsonl"
        if not self.data.exists():
            save_tiny_model("llama", self.model)
            write_chats(self.data)
        self.recipe = folder / "recipe.yaml"
        training = {"num_train_epochs": EPOCHS, "save_steps": 2}
        training |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": BATCH // 2}
        training |= {"learning_rate": RATE, "adam_epsilon": EPSILON, "weight_decay": DECAY}
        self.recipe.write_text(yaml.safe_dump({"model": self.model, "data": str(self.data), "training": training}))

    @cached_property
    def plain(self):
        """Weights, Adam's state, losses and token count of the unpatched model under torch's own AdamW."""
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model).train()
        data = prepare_data(str(self.data), load_processor(self.model), DataOptions())
        named = dict(model.named_parameters())
        groups = [
            {"params": [p for p in named.values() if p.dim() > 1], "weight_decay": DECAY},
            {"params": [p for p in named.values() if p.dim() == 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=RATE, eps=EPSILON)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
        losses, tokens = [], 0
        for epoch in range(EPOCHS):
            order = list(RandomSampler(data.dataset, generator=torch.Generator().manual_seed(42 + epoch)))
            for start in range(0, ROWS, BATCH):
                batch = data.collator([data.dataset[index] for index in order[start : start + BATCH]])
                loss = model(**batch).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                losses.append(loss.item())
                tokens += int(batch["attention_mask"].sum())
        state = {key: {name: optimizer.state[p][key] for name, p in named.items()} for key in ("exp_avg", "exp_avg_sq")}
        return {"weights": {name: p.detach() for name, p in named.items()}, "losses": losses, "tokens": tokens, **state}

    def check(self, output, report=None):
        """The saved model, the log and, if reported, the optimizer are those of the plain loop."""
        saved = transformers.AutoModelForCausalLM.from_pretrained(output)
        assert_same(dict(saved.named_parameters()), self.plain["weights"])
        state = json.loads((output / "trainer_state.json").read_text())
        torch.testing.assert_close(logged(output), self.plain["losses"], rtol=1e-5, atol=0)
        assert state["num_input_tokens_seen"] == self.plain["tokens"]
        if report is not None:
            found = torch.load(report)
            assert found["steps"] == {STEPS}
            for key in ("exp_avg", "exp_avg_sq"):
                assert_same(found[key], self.plain[key])


# For a plain loop that is a few lines long: the file's order, and updates that are the gradients.
SGD_RATE = 0.1
SGD = ["--optim", "sgd", "--learning-rate", SGD_RATE, "--lr-scheduler-type", "constant", "--max-grad-norm", 0]
SGD += ["--train-sampling-strategy", "sequential"]


def batches_of(source, model, rows, **options):
    """The data in file order, `rows` at a time, as the plain model takes it."""
    data = prepare_data(str(source), load_processor(str(model)), DataOptions(**options))
    items = [data.dataset[index] for index in range(len(data.dataset))]
    return [data.collator(items[start : start + rows]) for start in range(0, len(items), rows)]


def plain_sgd(model, batches, loss_of=lambda model, batch: model(**batch).loss):
    """Takes a step on each batch. Returns the losses."""
    optimizer, losses = torch.optim.SGD(model.train().parameters(), SGD_RATE), []
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def assert_same_updates(found, expected, start):
    """Relative to the change from `start`, of which the weights' own rounding takes some digits."""
    assert found.keys() == expected.keys()
    updates = {name: (expected[name] - start[name]).norm() for name in expected}
    whole = torch.stack(list(updates.values())).norm()
    assert whole > 0
    for name, update in updates.items():
        assert (found[name] - expected[name]).norm() <= 1e-4 * update + 1e-5 * whole, name


def logged(output, key="loss"):
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm(), name


def weights(folder):
    return load_file(next(itertools.chain(folder.glob("*.safetensors"), folder.glob("for_changed_base/*.safetensors"))))


def checkpoints(output):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in output.glob("checkpoint-*"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zero_a_page(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
