"""The program behind test_frameworks.py. It runs each job below on two ranks, and saves what they saw.

    python -m tests.training.two_ranks SOURCE HUB_ID FOLDER [JOB ...]

Importing the frameworks takes longer than all the training, so that is done once, and each job's ranks are forks.
"""

# ruff: noqa: E402
import gc

gc.disable()  # collections take a quarter of the time that the libraries need to start

import json
import multiprocessing
import os
import re
import sys
from functools import partial
from pathlib import Path

import lightning
import tokenizers
import torch
import transformers
import trl
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset
from transformers import LlavaForConditionalGeneration, Trainer, TrainingArguments
from trl import SFTTrainer  # noqa: F401 (loaded before the forks)

import gbc_webmix
from tests.support.data import ROOT
from tests.training.launching import free_port

SOURCE, HUB_ID, FOLDER, *CHOSEN = sys.argv[1:]
TRAINER_SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}


def loader(source=SOURCE, **options):
    size = {} if "buckets" in options else {"size": 8}
    return gbc_webmix.loader(source, **{"batch_size": 4, "crop": "random", "num_workers": 0} | size | options)


def step_of(batch):
    return [[key, *window] for key, window in zip(batch["key"], batch["window"].tolist())]


def steps_of(batches):
    return list(map(step_of, batches))


def refusal(function):
    try:
        function()
    except gbc_webmix.GbcError as error:
        return str(error)


def recipe(title, **names):
    """Run the snippet under that heading of the Training page."""
    code = re.search(rf"### {title}\n.*?```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1]
    exec(code, names := {"gbc_webmix": gbc_webmix, "source": SOURCE} | names)
    return names


def join_group():
    distributed.init_process_group("gloo")


class Model(lightning.LightningModule):
    """Notes every batch that it is given."""

    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(3, 1), []

    def forward(self, batch):
        self.steps.append(step_of(batch))
        return self.layer(batch["image"].float().mean((2, 3)) / 255).square().mean()

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("rows", float(len(batch["key"])), reduce_fx="sum", sync_dist=True, batch_size=1)

    def predict_step(self, batch):
        return batch["key"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def plain_loop():
    model = Model()
    recipe("A plain loop", model=model, optimizer=model.configure_optimizers())
    stream = gbc_webmix.load(SOURCE, split="train", streaming=True, shuffle=7, where="key != 'k0'")
    keys = []
    of_rank = split_dataset_by_node(stream, distributed.get_rank(), 2)
    for batch in DataLoader(of_rank, 3, num_workers=2, collate_fn=gbc_webmix.collate):
        distributed.all_reduce(batch["width"])  # hangs unless both ranks have as many batches
        keys += batch["key"]
    return {"recipe": model.steps, "stream": keys}


def accelerate_training():
    join_group()
    model, seen = Model(), {"updates": []}
    optimizer = model.configure_optimizers()
    optimizer.register_step_post_hook(lambda *_: seen["updates"].append(len(model.steps)))
    accelerator = recipe("accelerate", model=model, optimizer=optimizer)["accelerator"]
    seen["recipe"] = model.steps

    batches = accelerator.prepare(original := loader())
    seen["without set_epoch"] = steps_of(batches) + steps_of(batches)
    seen["state of the original"] = refusal(original.state_dict)
    rest = accelerator.skip_first_batches(accelerator.prepare(loader()), 1)
    rest.set_epoch(1)
    seen["skipped"] = steps_of(rest)
    seen["hub and buckets"] = steps_of(accelerator.prepare(loader(HUB_ID, buckets=16, num_workers=2)))
    batch = next(iter(prepare_data_loader(loader(), torch.device("meta"), put_on_device=True)))
    seen["devices"] = sorted({value.device.type for value in batch.values() if torch.is_tensor(value)})

    first, second = loader(), loader()
    first.set_epoch(1)
    next(begun := iter(first))
    for batches, use in ((first, Accelerator.save_state), (second, Accelerator.load_state)):
        accelerator = Accelerator()
        accelerator.register_for_checkpointing(batches)
        use(accelerator, "registered")
        distributed.barrier()
    begun.close()
    batches = accelerator.prepare(second)
    seen["registered, then prepared"] = steps_of(batches) + steps_of(batches)
    return seen


def accelerate_stateful():
    def prepared():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
        return accelerator, accelerator.prepare(loader(num_workers=1))

    join_group()
    accelerator, batches = prepared()
    list(batches)
    next(iter(batches))
    accelerator.save_state("stateful")
    distributed.barrier()
    seen = {}
    for sets_the_epoch in (True, False):
        accelerator, batches = prepared()
        accelerator.load_state("stateful")
        if sets_the_epoch:
            batches.set_epoch(1)
            seen["resumed"] = steps_of(batches)
        else:
            seen["without set_epoch"] = refusal(partial(list, batches))
    return seen


def accelerate_evaluation():
    def true_prompts(batch):
        return [truth[key] for key in batch["key"]]

    def gathered(field, **options):
        batches = accelerator.prepare(loader(**{"shuffle": False} | options))
        return [value for batch in batches for value in accelerator.gather_for_metrics(batch[field])]

    join_group()
    whole = gbc_webmix.loader(SOURCE, split="val", crop="pad", world_size=1, num_workers=0)
    truth = {key: text for batch in whole for key, text in zip(batch["key"], batch["prompt"])}
    names = recipe("Evaluation", write_prompts=true_prompts)
    accelerator, report = names["accelerator"], names.get("report")
    seen = {"report": report and [report.structure.score, report.missing, report.warnings]}
    numbered = {"transform": lambda sample: {"number": int(sample["key"][1:])}}
    for batch_size in (1, 3, 4, 10, 32):
        seen[f"tensors of {batch_size}"] = list(map(int, gathered("number", batch_size=batch_size, **numbered)))
    for batch_size, source in ((1, HUB_ID), (4, SOURCE)):
        options = {"source": source, "split": "val", "shuffle": True, "batch_size": batch_size}
        seen[f"shuffled by {batch_size}"] = list(map(int, gathered("number", **options, **numbered)))
    seen["drop_last"] = list(map(int, gathered("number", drop_last=True, **numbered)))
    seen["hub"], seen["buckets"] = gathered("key", source=HUB_ID, num_workers=2), gathered("key", buckets=16)

    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    stream = gbc_webmix.load(SOURCE, split="train", streaming=True, columns=["key"])
    batches = accelerator.prepare(DataLoader(stream, 4, collate_fn=gbc_webmix.collate))
    return seen | {"stream": [key for batch in batches for key in batch["key"]]}


def lightning_trainer():
    def fitted(batches, checkpoint=None, val=None, **options):
        options = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options} | options
        lightning.Trainer(**options).fit(model := Model(), batches, val, ckpt_path=checkpoint)
        return model.steps

    join_group()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer = partial(lightning.Trainer, accelerator="cpu", devices=2, strategy="ddp", **quiet)
    names = recipe("Lightning", module=Model())
    trainer, model = names["trainer"], names["module"]
    seen = {"recipe": model.steps, "validated": trainer.callback_metrics["rows"].item()}
    seen["default checkpoint"] = fitted(loader(), trainer.checkpoint_callback.best_model_path, max_epochs=3)
    seen["predicted"] = trainer.predict(model, loader(shuffle=False, num_workers=1))
    seen["hub and buckets"] = fitted(loader(HUB_ID, buckets=16, num_workers=2), max_epochs=1)
    for limit in (3, 2):
        moments = {"step": {"every_n_train_steps": 1}, "validation": {"save_on_train_epoch_end": False}, "epoch": {}}
        savers = [
            ModelCheckpoint(f"limit{limit}", f"{name}-{{step}}", monitor=None, save_top_k=-1, **when)
            for name, when in moments.items()
        ]
        savers[1].__class__ = type("AfterValidation", (ModelCheckpoint,), {})  # Lightning wants each to have a name
        options = {"val": loader(split="val", shuffle=False), "limit_train_batches": limit}
        seen[f"limit {limit}"] = fitted(loader(), callbacks=savers, **options)
        for name, step in [*(("step", n) for n in range(1, 2 * limit)), ("validation", limit), ("epoch", limit)]:
            seen[f"limit {limit}, {name} {step}"] = fitted(loader(), f"limit{limit}/{name}-step={step}.ckpt", **options)
    return seen


def fabric():
    join_group()
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    first, second = loader(), loader()
    batches = fabric.setup_dataloaders(first)
    seen = {"epochs": steps_of(batches)}
    for step, batch in enumerate(batches):
        seen["epochs"].append(step_of(batch))
        if step == 0:
            fabric.save("fabric.ckpt", {"data": first})
    fabric.load("fabric.ckpt", {"data": second})
    batches = fabric.setup_dataloaders(second)
    return seen | {"resumed": steps_of(batches) + steps_of(batches)}


class TrainerModel(Model):
    def forward(self, key, image, window, labels):
        return {"loss": super().forward({"key": key, "image": image, "window": window}), "numbers": labels}


class Wrapped(IterableDataset):
    def __iter__(self):
        return iter(loader())


def transformers_trainer():
    def trainer(batches, dataset=None, **options):
        options |= {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_steps": 4} | TRAINER_SETTINGS
        settings = TrainingArguments("trainer", **options)
        dataset = batches.dataset if dataset is None else dataset
        return Trainer(TrainerModel(), settings, train_dataset=dataset, data_collator=batches.collate_fn)

    def trained(checkpoint=None, **options):
        (made := trainer(labelled, **options)).train(checkpoint)
        distributed.barrier()
        return made.model.steps

    join_group()
    labelled = loader(transform=lambda sample: sample | {"labels": int(sample["key"][1:])})
    return {
        "trained": trained(),
        "resumed": trained("trainer/checkpoint-4"),
        "with workers": trained(dataloader_num_workers=1, save_strategy="no"),
        "predicted": trainer(labelled).predict(labelled.dataset).predictions.tolist(),
        "buckets": refusal(trainer(loader(buckets=16)).train),
        "the loader itself": refusal(trainer(labelled, labelled).train),
        "wrapped": refusal(
            trainer(labelled, Wrapped(), max_steps=1, accelerator_config={"dispatch_batches": False}).train
        ),
    }


def trl_trainer():
    join_group()
    words = ["?", "<pad>", "<end>", "<image>", *(f"k{number}" for number in range(100))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "extra_special_tokens": {"image_token": "<image>"}}
    template = "{% for m in messages %}{% for c in m.content %}{{ c.text or '<image>' }} {% endfor %}{% endfor %}"
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=8, **tiny)
    text = transformers.LlamaConfig(vocab_size=len(words), **tiny)
    model = LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, vision_feature_layer=-1)
    )
    steps = []

    def note_keys(_module, inputs):  # each caption is its row's key
        steps.append([[words[number]] for number in inputs[0].flatten().tolist() if number > 3])

    model.get_input_embeddings().register_forward_pre_hook(note_keys)
    trl.SFTConfig = partial(trl.SFTConfig, save_strategy="no", **TRAINER_SETTINGS)
    recipe("Trainer and TRL", model=model, processor=processor)
    return {"recipe": steps}


JOBS = (
    *(plain_loop, accelerate_training, accelerate_stateful, accelerate_evaluation),
    *(lightning_trainer, fabric, transformers_trainer, trl_trainer),
)


def run_rank(job, rank, port):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "ACCELERATE_USE_CPU": "true"}
    torch.manual_seed(0)
    Path(f"{job.__name__}-{rank}.json").write_text(json.dumps(job()))
    distributed.barrier()


def main():
    os.chdir(FOLDER)
    gc.freeze()  # Trainer collects by hand
    for job in (job for job in JOBS if job.__name__ in CHOSEN or not CHOSEN):
        port = free_port()
        ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(job, n, port)) for n in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


if __name__ == "__main__":
    main()
