"""Tiny random models of the kinds that `tiny` does not have."""

import json

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from testbed import tiny

_SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = {"image_size": 32, "patch_size": 8, **_SHAPE}
MEAN, STD = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.25]])[..., None, None]
QUICK_SAE = {"latents": 32, "k": 4, "rows": 128, "batch_size": 16, "eval_items": 3, "report_rows": 256}

OWN_MODELS = """
import torch
from torch import nn

class Tagger(nn.Module):
    '''Looks both ways, takes no mask, and puts positions first inside.'''

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(400, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 16)

    def forward(self, ids):
        return self.layer(self.embed(ids).transpose(0, 1)).transpose(0, 1)

def convnet(width=8):
    from own_parts import activation

    return nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), activation(), nn.Conv2d(width, 4, 1))
"""
OWN_PARTS = "from torch import nn\n\ndef activation():\n    return nn.ReLU(inplace=True)\n"


def write_own_models(root):
    (root / "own_models.py").write_text(OWN_MODELS)
    (root / "own_parts.py").write_text(OWN_PARTS)


def normalized(image):
    return (image[None] / 255 - MEAN) / STD


def _save(model, folder):
    model.save_pretrained(folder)
    stated = {"image_mean": MEAN.flatten().tolist(), "image_std": STD.flatten().tolist()}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return model.eval()


def framing_tokenizer(folder):
    """Puts a start and an end token around each text, as BERT's and CLIP's do."""
    tokenizer = tiny.save_tokenizer(folder)
    tokenizer.add_special_tokens({"bos_token": "<start>", "eos_token": "<end>", "pad_token": "<|endoftext|>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<start> $A <end>",
        special_tokens=[("<start>", tokenizer.bos_token_id), ("<end>", tokenizer.eos_token_id)],
    )
    tokenizer.model_max_length = 32
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_resnet(folder):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    return _save(transformers.ResNetForImageClassification(config), folder).resnet


def save_mae(folder):
    return _save(transformers.ViTMAEModel(transformers.ViTMAEConfig(**_VISION)), folder)


def save_clip_image_tower(folder):
    return _save(transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**_VISION)), folder)


def save_t5_encoder(folder):
    config = transformers.T5Config(vocab_size=len(framing_tokenizer(folder)), d_model=16, d_ff=16, d_kv=4, num_layers=1)
    return _save(transformers.T5EncoderModel(config), folder)


def save_bert(folder):
    config = transformers.BertConfig(vocab_size=len(framing_tokenizer(folder)), **_SHAPE)
    return _save(transformers.BertForMaskedLM(config), folder).bert


def _clip_text(tokenizer):
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {"vocab_size": len(tokenizer), "max_position_embeddings": 32, **ids, **_SHAPE}


def save_clip(folder):
    text = _clip_text(framing_tokenizer(folder))
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=16)
    return _save(transformers.CLIPModel(config), folder)


_BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def save_unet(folder):
    """For 8-pixel images."""
    import diffusers

    kinds = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(sample_size=8, **kinds, **_BLOCKS)
    pipeline = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler(100, beta_end=0.1))
    pipeline.save_pretrained(folder)
    return pipeline


def _latent_parts(folder, **unet):
    """For 16-pixel images, through 8 x 8 latents."""
    import diffusers

    tokenizer = framing_tokenizer(folder / "tokenizer")
    unet |= {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "sample_size": 8}
    unet |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]}
    vae = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return {
        "vae": diffusers.AutoencoderKL(**vae, **_BLOCKS).eval(),
        "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**_clip_text(tokenizer))).eval(),
        "tokenizer": tokenizer,
        "unet": diffusers.UNet2DConditionModel(**unet, **_BLOCKS).eval(),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    }


def _save_pipeline(pipeline, folder):
    pipeline.save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save_text_to_image(folder):
    from diffusers import StableDiffusionPipeline

    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return _save_pipeline(StableDiffusionPipeline(**_latent_parts(folder, cross_attention_dim=32), **unchecked), folder)


def save_sdxl(folder):
    from diffusers import StableDiffusionXLPipeline

    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    parts = _latent_parts(folder, cross_attention_dim=64, projection_class_embeddings_input_dim=6 * 4 + 16, **added)
    config = transformers.CLIPTextConfig(projection_dim=16, **_clip_text(parts["tokenizer"]))
    parts |= {
        "tokenizer_2": parts["tokenizer"],
        "text_encoder_2": transformers.CLIPTextModelWithProjection(config).eval(),
    }
    return _save_pipeline(StableDiffusionXLPipeline(**parts), folder)


def _language(size):
    return _SHAPE | {"vocab_size": size, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64}


def save_language_model(folder, family):
    """With norms that are not at their initial values."""
    text = _language(len(tiny.save_tokenizer(folder)))
    linear = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    qwen = text | linear | {"layer_types": ["linear_attention", "full_attention"]}
    qwen_vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    gemma = text | {
        "vocab_size_per_layer_input": text["vocab_size"],
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 16,
    }
    name, config = {
        "gemma3": ("Gemma3", {"text_config": text, "vision_config": _VISION, "mm_tokens_per_image": 4}),
        "gemma4": ("Gemma4", {"text_config": gemma}),
        "mistral3": ("Mistral3", {"text_config": text, "vision_config": _VISION, "tie_word_embeddings": False}),
        "qwen3_5": ("Qwen3_5", {"text_config": qwen, "vision_config": qwen_vision, "tie_word_embeddings": False}),
        "llava": ("Llava", {"text_config": text, "vision_config": _VISION}),
    }[family]
    model = getattr(transformers, f"{name}ForConditionalGeneration")(
        transformers.AutoConfig.for_model(family, **config)
    )
    model.get_decoder().norm.weight.data.uniform_(0.2, 2)
    return _save(model, folder)


def save_siglip(folder):
    """Its 30 pixels are no multiple of its patches' 7, as with so400m."""
    text = _clip_text(framing_tokenizer(folder))
    config = transformers.SiglipConfig(text_config=text, vision_config=_VISION | {"image_size": 30, "patch_size": 7})
    return _save(transformers.SiglipModel(config), folder)


def save_joint_transformer(folder, family):
    """Flux or SD3, with 16 tokens of image."""
    import diffusers

    parts = _latent_parts(folder, cross_attention_dim=32)
    clip = transformers.CLIPTextConfig(projection_dim=16, **_clip_text(parts["tokenizer"]))
    shape = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "pooled_projection_dim": 32}
    shared = {"vae": parts["vae"], "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)}
    shared |= {"tokenizer": parts["tokenizer"], "tokenizer_2": parts["tokenizer"]}
    if family == "sd3":
        shape |= {"sample_size": 8, "in_channels": 4, "out_channels": 4, "caption_projection_dim": 16}
        encoders = {
            name: transformers.CLIPTextModelWithProjection(clip).eval() for name in ("text_encoder", "text_encoder_2")
        }
        denoiser = diffusers.SD3Transformer2DModel(joint_attention_dim=64, **shape).eval()
        pipeline = diffusers.StableDiffusion3Pipeline(
            denoiser, text_encoder_3=None, tokenizer_3=None, **encoders, **shared
        )
    else:
        shape |= {"in_channels": 16, "num_single_layers": 1, "axes_dims_rope": (2, 2, 4)}
        t5 = transformers.T5Config(vocab_size=clip.vocab_size, d_model=16, d_ff=16, d_kv=4, num_layers=1)
        encoders = {"text_encoder": parts["text_encoder"], "text_encoder_2": transformers.T5EncoderModel(t5).eval()}
        denoiser = diffusers.FluxTransformer2DModel(joint_attention_dim=16, **shape).eval()
        pipeline = diffusers.FluxPipeline(transformer=denoiser, **encoders, **shared)
    return _save_pipeline(pipeline, folder)
