"""Small random models and made-up data, so that most tests need no download."""

import json
from functools import cache

import numpy as np
from PIL import Image

WIDTH = 32
_SYLLABLES = ["ka", "lo", "mi", "ne", "su", "ta", "ri", "vo", "pe", "du", "xa", "bo"]


@cache
def prose(seed, size=3000):
    """About `size` bytes of lines of made-up words."""
    random = np.random.default_rng(seed)
    words = np.array([a + b for a in _SYLLABLES for b in _SYLLABLES])
    lines = (" ".join(random.choice(words, random.integers(6, 16))) + "." for _ in range(max(size // 55, 1)))
    return "\n".join(lines) + "\n"


def write_texts(folder, seeds, size=3000):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (folder / f"text{seed:03d}.txt").write_text(prose(seed, size))


def write_images(folder, seeds, size=(40, 48)):
    """Smooth pictures in the subfolders `red` (even seeds) and `blue` (odd seeds)."""
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(0, 128, (6, 6, 3), np.uint8)
        pixels[..., 2 * (seed % 2)] += 127
        path = folder / ("blue" if seed % 2 else "red") / f"image{seed:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)


def save_tokenizer(folder, vocabulary=400):
    """Byte-level BPE that, like GPT-2's, adds no BOS by itself."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([prose(0, 20000)], vocabulary, special_tokens=["<|endoftext|>"], show_progress=False)
    end = "<|endoftext|>"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, bos_token=end, eos_token=end)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_gpt2(folder, seed=0, width=WIDTH):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    size = len(save_tokenizer(folder))
    torch.manual_seed(seed)
    shape = {"n_embd": width, "n_layer": 3, "n_head": 2, "n_positions": 64, "initializer_range": 0.2}
    GPT2LMHeadModel(GPT2Config(vocab_size=size, bos_token_id=0, eos_token_id=0, **shape)).save_pretrained(folder)
    return folder


def save_dino(folder, width=WIDTH):
    """For 32-pixel images: a class token and 4 x 4 patches."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=width, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8)
    Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}')
    return folder


def planted_rows(rows, width=32, features=64, active=3, seed=0):
    """Rows that each add up a few of some unit directions, far from the origin; and those directions."""
    random = np.random.default_rng(seed)
    directions = random.normal(size=(features, width))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    picks = random.random((rows, features)).argpartition(active, 1)[:, :active]
    x = np.einsum("na,nad->nd", random.uniform(0.5, 1.5, picks.shape), directions[picks])
    return (5 * x + 3 + random.normal(scale=0.05, size=x.shape)).astype(np.float32), directions.astype(np.float32)


CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content | trim }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def save_chat_model(folder, template=CHAT_TEMPLATE, seed=0, width=8):
    """Its headers are special tokens that `all_special_ids` leaves out. Returns the tokenizer."""
    import torch
    from tokenizers import AddedToken
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = save_tokenizer(folder)
    tokenizer.backend_tokenizer.add_special_tokens(
        [AddedToken(name, special=True) for name in ("<|turn|>", "<|done|>")]
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    shape = {"n_embd": width, "n_layer": 2, "n_head": 2, "n_positions": 128, "initializer_range": 0.2}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape)).save_pretrained(
        folder
    )
    return tokenizer


def conversation(seed):
    roles = ("system", "user", "assistant")[seed % 2 :]
    return [{"role": role, "content": prose(3 * seed + at, 1)[:24].strip()} for at, role in enumerate(roles)]


def save_siglip(folder):
    """Both towers, for 32-pixel images, with a processor."""
    import torch
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel, SiglipProcessor

    tokenizer = save_tokenizer(folder)
    tokenizer.pad_token = tokenizer.eos_token
    shape = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape | {"vocab_size": len(tokenizer), "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    SiglipModel(
        SiglipConfig(text_config=text, vision_config=shape | {"image_size": 32, "patch_size": 8})
    ).save_pretrained(folder)
    SiglipProcessor(SiglipImageProcessor(size={"height": 32, "width": 32}), tokenizer).save_pretrained(folder)
    return folder


def planted_pair(rows, width=32, shared=48, own=8, active=3, seed=0):
    """[rows, 2, width] at unlike scales; the directions; and for each its one source, or -1 if both have it."""
    random = np.random.default_rng(seed)
    count = shared + 2 * own
    directions = random.normal(size=(count, width))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    owners = np.repeat([-1, 0, 1], [shared, own, own])
    codes = random.uniform(0.5, 1.5, (rows, count)) * (random.random((rows, count)) < active / count)
    x = np.stack([codes * (owners != 1 - source) @ directions for source in (0, 1)], 1)
    x += random.normal(scale=0.01, size=x.shape)
    return (x * [[1], [40]] + [[3], [-20]]).astype(np.float32), directions.astype(np.float32), owners


def planted_map(rows, seed=0):
    """Rows of width 32, and targets of width 20: a linear map of them, and a direction for each feature that fires."""
    x, directions = planted_rows(rows, seed=seed)
    random = np.random.default_rng(1)
    fires = ((x - 3) @ directions.T / 5 - 0.6).clip(0)
    return x, (0.02 * (x @ random.normal(size=(32, 20)) + 9 * fires @ random.normal(size=(64, 20))) - 7).astype(
        np.float32
    )


SYNONYMS = [("grief", "sadness", "sorrow"), ("anger", "rage", "fury"), ("whale", "leviathan"), ("danger", "peril")]


def save_embedder(folder, layers=0):
    """A sentence embedder to which each group of `SYNONYMS` is close, and any other two words are unrelated."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    made_up = [a + b for a in _SYLLABLES for b in _SYLLABLES]
    words = [*special, *(word for group in SYNONYMS for word in group), *made_up, "##s"]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "num_hidden_layers": layers, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=len(words), **shape))
    vectors = torch.randn(len(words), 256)
    vectors[: len(special)] = 0
    for group in SYNONYMS:
        vectors[[words.index(word) for word in group]] += 2 * torch.randn(256)
    model.embeddings.word_embeddings.weight.data = vectors
    model.embeddings.position_embeddings.weight.data.zero_()
    model.embeddings.token_type_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    return folder


def as_sentence_embedder(folder, window=32, prompt=None, **pooling):
    """Adds the files of sentence-transformers to a model's folder."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        "sentence_bert_config.json": {"max_seq_length": window},
        "config_sentence_transformers.json": {"prompts": {"query": "ask: ", "document": prompt} if prompt else {}},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def reviews(count, seed=0, whales=0.4, rage=0.0):
    """Rows of made-up words. Those shares of the side `sea` speak of whales and of anger, in several words."""
    random = np.random.default_rng(seed)
    words = [a + b for a in _SYLLABLES for b in _SYLLABLES]
    rows = []
    for number in range(count):
        side = ["land", "sea"][random.integers(2)]
        text = random.choice(words, random.integers(6, 16)).tolist()
        for place, (synonyms, share) in enumerate([(("whale", "whales"), whales), (SYNONYMS[1], rage)]):
            if side == "sea" and random.random() < share:
                text[3 * place : 3 * place + 2] = random.choice(synonyms, 2)
        rows.append({"id": number, "text": " ".join(text).capitalize() + "!", "side": side})
    return rows
