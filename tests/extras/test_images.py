"""Rows with images, against each sample alone as transformers prepares it."""

import copy

import fsspec
import pytest
import torch
import torch.distributed as dist
import transformers
import yaml
from torch.distributed.fsdp import fully_shard

import packer
import packer.trainers
from packer.errors import PackerError
from tests import vision
from tests.extras.launch import launch
from tests.extras.planned_ranks import arguments, new_model
from tests.support import assistant, chat, labels_of, read_samples, tokenized, user, write_jsonl
from tests.vision import by_processor, part, picture, text

CONVERSATIONS = [
    [user([part(picture(120, 60, 1)), text("What is it?")]), assistant("A flag.")],
    [user("No picture?"), assistant("None at all.")],
    [user([text("A"), part(picture(60, 150, 2, "JPEG", 6)), part(picture(90, 90, 3))]), assistant("Two of them.")],
    [user("Hi."), assistant("Hello."), user([part(picture(60, 120, 4))]), assistant("One more.")],
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda name: vision.SMOLVLM if name == "smolvlm" else vision.folder_of(name, root)


def model_of(folder):
    torch.manual_seed(0)
    if folder == vision.SMOLVLM:
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    if model.config.model_type == "gemma3":  # it starts as zeros, so no pixel would count
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def alone(model, folder, conversations, samples, **options):
    """The summed log-probability of each."""
    sums = []
    for messages, sample in zip(conversations, samples, strict=True):
        labels = torch.tensor([labels_of(sample)])
        loss = model(**by_processor(folder, messages, "pt", **options), labels=labels).loss
        sums.append(-loss * (labels >= 0).sum())
    return torch.stack(sums)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"])
@torch.no_grad()
def test_a_row_has_the_loss_of_its_samples_alone(folder_of, name, tmp_path):
    folder, is_real = folder_of(name), name == "smolvlm"
    options = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 512}} if is_real else {}
    conversations = CONVERSATIONS[: 2 if is_real else 4] + CONVERSATIONS[3:] * is_real
    _, samples = tokenized(tmp_path, [chat(*its) for its in conversations], tokenizer=folder, image_options=options)
    packer.balance(tmp_path / "packed", dp=1, max_tokens=2048, pad_to=2)
    model = model_of(folder).eval()
    expected = alone(model, folder, conversations, samples, **options)
    for padded in (False, True)[: 2 - is_real]:
        rows = packer.ShardDataset(tmp_path / "packed", model=model, padded=padded)
        (row,) = torch.utils.data.DataLoader(rows, batch_size=None, num_workers=int(name == "qwen3_vl"))
        assert rows.padded == (padded or name == "gemma3")
        torch.testing.assert_close(row.logprobs(model), expected[row.sample_ids], rtol=1e-4, atol=1e-4)
    if not is_real:
        row.inputs["pixel_values"].mul_(-1)
        assert not torch.allclose(row.logprobs(model), expected[row.sample_ids], rtol=1e-3)


@torch.no_grad()
def test_a_shared_prefix_ends_at_the_first_image(folder_of, tmp_path):
    folder = folder_of("qwen3_vl")
    conversations = [
        [user([text("Look. " * 9), part(picture(seed=n)), text("And?")]), assistant("So.")] for n in (1, 2)
    ]
    _, samples = tokenized(tmp_path, [chat(*its) for its in conversations], tokenizer=folder)
    assert samples[0]["input_ids"] == samples[1]["input_ids"]
    saved = packer.balance(tmp_path / "packed", dp=1, max_tokens=2048, share_prefixes=True)["saved_tokens"]
    assert saved == samples[1]["image_spans"][0]["start"]
    (row,) = packer.ShardDataset(tmp_path / "packed", model=(model := model_of(folder).eval()))
    torch.testing.assert_close(row.logprobs(model), alone(model, folder, conversations, samples)[row.sample_ids])


@pytest.fixture(scope="module")
def build(folder_of, tmp_path_factory):
    """In each step, one of the two ranks has no image."""
    root = tmp_path_factory.mktemp("images")
    write_jsonl(root / "data.jsonl", [chat(*its) for its in CONVERSATIONS[:2]])
    recipe = {"tokenizer": folder_of("qwen2_5_vl"), "sources": {"all": {"path": "data.jsonl"}}}
    recipe |= {"balance": {"dp": 2, "batch_size": 1}, "check": {"max_idle": 100, "max_spread": 999}}
    (root / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    packer.build(root / "recipe.yaml", out=root / "out")
    return root


def _fsdp_rank(folder, out):
    dist.init_process_group("gloo")
    model = model_of(folder)
    for module in (*model.model.visual.blocks, *model.model.language_model.layers, model):
        fully_shard(module)
    (row,) = packer.ShardDataset(out, model=model)
    (2 * row.loss(model)).backward()
    gradients = {name: weights.grad.full_tensor() for name, weights in model.named_parameters()}
    if dist.get_rank() == 0:
        torch.save(gradients, out.parent / "gradients.pt")
    dist.destroy_process_group()


def test_under_fsdp_a_rank_with_no_image_keeps_step_and_changes_no_gradient(folder_of, build):
    folder, samples = folder_of("qwen2_5_vl"), read_samples(build / "out" / "train")
    launch(_fsdp_rank, folder, build / "out")
    model, trained = model_of(folder), sum(label >= 0 for sample in samples for label in labels_of(sample))
    (-alone(model, folder, CONVERSATIONS[:2], samples).sum() / trained).backward()
    expected = {name: weights.grad for name, weights in model.named_parameters()}
    torch.testing.assert_close(torch.load(build / "gradients.pt"), expected, rtol=1e-3, atol=1e-4)


def test_a_bucket_gives_the_same_pixels_and_the_loader_refuses_what_would_be_wrong(folder_of, build, tmp_path):
    packer.build(build / "recipe.yaml", out=(url := f"memory://bucket/{tmp_path.name}"))
    for rank in (0, 1):
        here, there = (packer.ShardDataset(place, rank, 2, padded=True) for place in (build / "out", url))
        assert here[0].inputs["pixel_values"].equal(there[0].inputs["pixel_values"])
    fsspec.filesystem("memory").rm(url, recursive=True)
    with pytest.raises(PackerError, match="Pass model="):
        packer.ShardDataset(build / "out", 0, 2)
    with pytest.raises(PackerError, match="no vision encoder"):
        packer.ShardDataset(build / "out", 0, 2, model=new_model("Trainer"))


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer", "DPOTrainer", "KTOTrainer"])
def test_the_trainers_train_on_the_pixels(folder_of, name, tmp_path):
    folder, task = folder_of("qwen2_5_vl"), {"DPOTrainer": "dpo", "KTOTrainer": "kto"}.get(name, "sft")
    more = {"sft": {}, "dpo": {"rejected_response": "No."}, "kto": {"label": True}}[task]
    _, samples = tokenized(tmp_path, [chat(*its, **more) for its in CONVERSATIONS], tokenizer=folder, task=task)
    packer.balance(tmp_path / "packed", dp=1, max_tokens=2048)
    before = model_of(folder)
    models = {"model": copy.deepcopy(before)} | ({} if task == "sft" else {"ref_model": copy.deepcopy(before)})
    trainer = getattr(packer.trainers, name)(
        **models, args=arguments(name, tmp_path), train_dataset=tmp_path / "packed"
    )
    loss = trainer.train().training_loss
    assert not trainer.model.model.visual.patch_embed.proj.weight.equal(before.model.visual.patch_embed.proj.weight)
    if task == "sft":
        trained = sum(label >= 0 for sample in samples for label in labels_of(sample))
        assert loss == pytest.approx(-alone(before, folder, CONVERSATIONS, samples).sum().item() / trained, 1e-4)


def test_an_image_that_is_damaged_within_is_named_in_training(folder_of, tmp_path):
    whole = vision.picture(kind="JPEG")
    images = [whole, whole[:-40] + b"\xff\xd8" + whole[-38:]]
    records = [{"prompt": "<image>What?", "completion": "A cat.", "image": vision.inline(data)} for data in images]
    packer.tokenize(records, out=tmp_path, tokenizer=folder_of("qwen2_5_vl"), workers=1)
    packer.balance(tmp_path, dp=1, batch_size=2)
    with pytest.raises(PackerError, match=r"(?s)is damaged within.*inspect --sample 1`"):
        packer.ShardDataset(tmp_path, padded=True)[0]
