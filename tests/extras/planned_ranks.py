"""For the tests of packer.trainers: tiny models, the runs of one rank, and one process that runs each sample alone."""

import copy
from collections import defaultdict
from functools import partial

import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from torch.nn.functional import logsigmoid

import packer.trainers
from tests.promises.record import RELEASED
from tests.support import labels_of, load_tokenizer, read_samples, read_shards

TINY = RELEASED / "tiny"
TASKS = {"Trainer": "sft", "SFTTrainer": "sft", "DPOTrainer": "dpo", "KTOTrainer": "kto", "RewardTrainer": "dpo"}
WEIGHTS = {"short": 1, "long": 2.5}  # of the sources
LEARNING_RATE, BETA, SAVED_STEP = 0.05, 0.1, 1
OTHER_LOSSES = {
    "SFTTrainer": {"loss_type": "dft", "learning_rate": 2},
    "DPOTrainer": {"loss_type": ["sigmoid", "ipo", "aot", "sft"], "ld_alpha": 0.5},
    "KTOTrainer": {"undesirable_weight": 1.5},
    "RewardTrainer": {"center_rewards_coefficient": 0.1},
}


def new_model(name, leaks=False, seed=0, **more):
    """BLOOM lets a packed sample see those before it."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": len(load_tokenizer(TINY)), "hidden_size": 16, "initializer_range": 0.3, "num_labels": 1}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = (transformers.BloomConfig if leaks else transformers.LlamaConfig)(**sizes | more)
    if name == "RewardTrainer":
        return transformers.AutoModelForSequenceClassification.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def arguments(name, out, **more):
    """The defaults, but for the optimizer, the device and the precision."""
    settings = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    settings |= {"ddp_backend": "gloo"} if dist.is_initialized() else {}
    config = transformers.TrainingArguments if name == "Trainer" else getattr(trl, name.replace("Trainer", "Config"))
    return config(str(out), **settings | more)


def models_for(name, variant="plain"):
    """The arguments of a trainer that name its models."""
    models = {"model": new_model(name, leaks=variant == "leaks")}
    if variant == "lora":
        task = "SEQ_CLS" if name == "RewardTrainer" else "CAUSAL_LM"
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task)
        return (
            {"model": peft.get_peft_model(models["model"], lora)}
            if name == "Trainer"
            else models | {"peft_config": lora}
        )
    if name in ("DPOTrainer", "KTOTrainer"):
        models["ref_model"] = new_model(name, leaks=variant == "leaks", seed=1)
    return models


def trainer_for(name, data, out, variant="plain", **settings):
    args = arguments(name, out, **settings)
    return getattr(packer.trainers, name)(**models_for(name, variant), args=args, train_dataset=data)


def outcome(trainer, **options):
    model, lines = trainer.model, []
    start = copy.deepcopy(model.state_dict())
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: lines.append(len(output) * model.training))
    trainer.train(**options)
    return {"start": start, "end": model.state_dict(), "logs": trainer.state.log_history, "padded": max(lines) > 1}


def trls_own(name, exported, out):
    class Tokenized(getattr(trl, name)):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    (settings,) = exported["settings"].values()
    data = datasets.Dataset.from_parquet(exported["out"], cache_dir=str(out / f"cache-{dist.get_rank()}"))
    args = arguments(name, out, **settings, **OTHER_LOSSES[name])
    kind = trl.SFTTrainer if name == "SFTTrainer" else Tokenized
    return kind(**models_for(name), args=args, train_dataset=data, processing_class=load_tokenizer(TINY))


def train_rank(folder, exports):
    dist.init_process_group("gloo")
    outcomes = {}
    for name, task in TASKS.items():
        new = partial(trainer_for, name, folder / task, folder / name)
        outcomes[name, "plain"] = outcome(new(save_strategy="steps", save_steps=SAVED_STEP, eval_strategy="epoch"))
        dist.barrier()
        checkpoint = folder / name / f"checkpoint-{SAVED_STEP}"
        outcomes[name, "resumed"] = outcome(new(logging_strategy="no"), resume_from_checkpoint=str(checkpoint))
        outcomes[name, "lora"] = outcome(new("lora"))
        outcomes[name, "leaks"] = outcome(new("leaks"))
    for name, settings in OTHER_LOSSES.items():
        unweighted = folder / f"unweighted-{TASKS[name]}"
        outcomes[name, "ours"] = outcome(trainer_for(name, unweighted, folder / "run", **settings))
        outcomes[name, "theirs"] = outcome(trls_own(name, exports[name], folder / "run"))
    torch.save(outcomes, folder / f"rank-{dist.get_rank()}.pt")
    dist.barrier()


def planned_steps(part):
    """For each step, its turns. A turn is one row of each rank, and a row is its samples."""
    samples, steps = read_samples(part), defaultdict(list)
    for turn in zip(*read_shards(part), strict=True):
        steps[turn[0]["step"]].append([[samples[number] for number in row["sample_ids"]] for row in turn])
    return steps


class Alone:
    """The losses by their definitions."""

    def __init__(self, name, variant, start):
        self.name, models = name, models_for(name, variant)
        self.model, self.reference = models["model"], models.get("ref_model") or new_model(name)
        if "peft_config" in models:
            self.model = peft.get_peft_model(self.model, models["peft_config"])
        self.model.load_state_dict(start)
        self.model.config.pad_token_id = load_tokenizer(TINY).pad_token_id

    def train(self, steps):
        """Returns the logs of each step."""
        optimizer, logs = torch.optim.SGD(self.model.parameters(), lr=LEARNING_RATE), []
        for turns in steps:
            logs.append(self.losses(turns))
            logs[-1]["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        return logs

    def losses(self, turns):
        terms = [
            (sample["source"].rpartition("/")[2][4:-6], loss) for turn in turns for sample, loss in self.terms(turn)
        ]
        total = sum(WEIGHTS[source] * loss for source, loss in terms) / sum(WEIGHTS[source] for source, _ in terms)
        by_source = defaultdict(list)
        for source, loss in terms:
            by_source[f"loss/{source}"].append(loss)
        return {"loss": total} | {name: torch.stack(losses).mean() for name, losses in by_source.items()}

    def terms(self, turn):
        samples = [sample for row in turn for sample in row]
        pairs = zip(samples[::2], samples[1::2], strict=False)
        if self.name == "DPOTrainer":
            return [(a, -logsigmoid(BETA * (self.ratio(*sides(a)) - self.ratio(*sides(b))))) for a, b in pairs]
        if self.name == "RewardTrainer":
            return [(a, -logsigmoid(self.reward(a) - self.reward(b))) for a, b in pairs]
        if self.name == "KTOTrainer":
            crossed = [(sides(row[i])[0], sides(row[i - 1])[1]) for row in turn if row[1:] for i in range(len(row))]
            with torch.no_grad():
                kl = max(0, sum(self.ratio(*sample) for sample in crossed) / max(1, len(crossed)))
            gains = [(self.ratio(*sides(sample)) - kl) * (1 if sample["label"] else -1) for sample in samples]
            return [(sample, 1 - torch.sigmoid(BETA * gain)) for sample, gain in zip(samples, gains, strict=True)]
        return [(sample, -logprob) for sample in samples for logprob in logprobs(self.model, *sides(sample))]

    def ratio(self, prompt, answer):
        return logprobs(self.model, prompt, answer).sum() - logprobs(self.reference, prompt, answer).sum().detach()

    def reward(self, sample):
        return self.model(torch.tensor([sample["input_ids"]])).logits[0, 0]


def sides(sample):
    """The prompt and the answer."""
    answer = [label for label in labels_of(sample) if label != -100]
    return sample["input_ids"][: labels_of(sample).index(answer[0])], answer


def logprobs(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]
