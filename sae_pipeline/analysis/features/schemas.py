"""The files of `features/<name>` and `labels/<name>`. `docs/features.md` describes each column."""

import pyarrow as pa

FEATURES = "features.parquet"
EXAMPLES = "examples.parquet"
CONTEXTS = "contexts.parquet"
SAMPLES = "samples.parquet"
LABELS = "labels.parquet"
PEOPLE = "people.json"
MEANINGS = "meanings.safetensors"
WORD_MATCHES = "word_matches.parquet"
_TEXTS = pa.list_(pa.string())
_WHOLES = pa.list_(pa.int32())
_FLOATS = pa.list_(pa.float32())

STATISTICS = pa.schema(
    {
        "max": pa.float32(),
        "mean": pa.float32(),
        "histogram": _WHOLES,
        "tokens": _TEXTS,
        "words": _TEXTS,
        "files": _TEXTS,
    }
)
EXAMPLE = pa.schema(
    {
        "feature": pa.int32(),
        "group": pa.int8(),
        "activation": pa.float32(),
        "token": pa.string(),
        "text": pa.string(),
        "path": pa.string(),
        "context": pa.int32(),
        "position": pa.int32(),
        "positions": _WHOLES,
        "activations": _FLOATS,
    }
)
CONTEXT = pa.schema(
    {
        "context": pa.int32(),
        "source": pa.string(),
        "path": pa.string(),
        "item": pa.int64(),
        "record": pa.int64(),
        "copies": pa.int32(),
        "split": pa.string(),
        "timestep": pa.int32(),
        "class": pa.string(),
        "tokens": _TEXTS,
        "roles": pa.list_(pa.struct({"start": pa.int32(), "role": pa.string()})),
        "prompt": pa.string(),
        "image": pa.binary(),
        "grid": pa.int32(),
        "leading": pa.int32(),
    }
)
SAMPLE = pa.schema(
    {
        "feature": pa.int32(),
        "context": pa.int32(),
        "position": pa.int32(),
        "activation": pa.float32(),
        "unseen": pa.bool_(),
    }
)
LABEL = pa.schema(
    {
        "feature": pa.int32(),
        "id": pa.string(),
        "label": pa.string(),
        "by": pa.string(),
        "score": pa.float64(),
        "reliable": pa.bool_(),
        "note": pa.string(),
        "generated": pa.string(),
    }
)
WORD_MATCH = pa.schema({"word": pa.string(), "features": _WHOLES, "closeness": _FLOATS})
