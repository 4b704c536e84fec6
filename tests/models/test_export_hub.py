import copy
import json

import numpy as np
import onnxruntime
import pytest

import ortkv
from ortkv_models import ExportError, Roles, export_source

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf_zoo = pytest.importorskip("hf_zoo")

GROWS = Roles(grow={"input_ids": 1, "attention_mask": 1})
ROLES = (
    dict.fromkeys(hf_zoo.DECODERS, GROWS)
    | dict.fromkeys(hf_zoo.ENCODER_DECODERS, Roles(grow={"decoder_input_ids": 1}))
    | {"bert": Roles(), "sam": Roles(query=["input_points", "input_labels"])}
)
LEFT_OUT = {"t5": "decoder_attention_mask", "bert": "token_type_ids", "sam": "input_boxes"}


def export_and_compare(model, folder, exporter=None):
    model.save_pretrained(folder)
    exported = export_source(f"hf:{folder}", folder / "model.onnx", exporter=exporter)
    session = onnxruntime.InferenceSession(exported.path, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(**{name: torch.tensor(x) for name, x in exported.sample.items()})
    actual = session.run(None, exported.sample)
    for output, value in zip(session.get_outputs(), actual, strict=True):
        reference = expected[output.name].numpy()
        np.testing.assert_allclose(value, reference, atol=1e-4 * np.abs(reference).max())
    return exported, session


@pytest.mark.parametrize(
    "name",
    ["gpt2", "t5", "bert", pytest.param("sam", marks=pytest.mark.slow)],
)
def test_roles_follow_from_the_kind_of_model(name, tmp_path):
    exported, _ = export_and_compare(hf_zoo.build(name), tmp_path, "torchscript")
    assert exported.roles == ROLES[name]
    assert len(exported.notes) == (name in LEFT_OUT)
    assert all(LEFT_OUT[name] in note for note in exported.notes)


@pytest.mark.slow
def test_dynamo_is_the_first_choice(tmp_path):
    exported, session = export_and_compare(hf_zoo.build("gpt_neo"), tmp_path)
    assert all(str(n).replace("_", "").isalnum() for i in session.get_inputs() for n in i.shape)
    assert (exported.exporter, exported.notes) == ("dynamo", [])


def test_a_half_precision_decoder_becomes_float32_with_no_cache(tmp_path):
    hf_zoo.build("llama").bfloat16().save_pretrained(tmp_path)
    exported = export_source(f"hf:{tmp_path}", tmp_path / "model.onnx", exporter="torchscript")
    session = onnxruntime.InferenceSession(exported.path, providers=["CPUExecutionProvider"])
    assert {i.name: i.shape for i in session.get_inputs()} == {
        "input_ids": ["batch", "length"],
        "attention_mask": ["batch", "length"],
    }
    assert [(o.name, o.type) for o in session.get_outputs()] == [("logits", "tensor(float)")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_naming_position_ids_adds_that_input(name, tmp_path):
    model = hf_zoo.build(name)
    model.save_pretrained(tmp_path)
    bundle = ortkv.optimize(f"hf:{tmp_path}", grow=GROWS.grow | {"position_ids": 1})
    mask = np.ones((2, 40), np.int64)
    mask[1, :6] = 0
    feeds = {
        "input_ids": np.random.default_rng(0).integers(3, 90, mask.shape),
        "attention_mask": mask,
        "position_ids": 3 * np.maximum(mask.cumsum(1) - 1, 0),  # a rotation ignores a mere shift
    }
    with torch.no_grad():
        expected = model(**{k: torch.tensor(x) for k, x in feeds.items()}).logits.numpy()
    session = ortkv.Session(bundle)
    cache, rows, sizes = session.prime(), [], []
    for step in np.split(np.arange(40), [9, 10, 25]):
        rows.append(session.step(cache, {k: x[:, step] for k, x in feeds.items()})["logits"])
        sizes.append(cache.nbytes)
    shown = mask.astype(bool)
    np.testing.assert_allclose(np.concatenate(rows, 1)[shown], expected[shown], atol=1e-4)
    assert (sizes[-1] == sizes[-2]) == (name == "mistral")  # its window is still derived


def test_position_ids_are_refused_where_they_mean_nothing(tmp_path):
    hf_zoo.build("t5").save_pretrained(tmp_path)
    with pytest.raises(ExportError, match="takes no 'position_ids'"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx", position_ids=True)
    with pytest.raises(ExportError, match="Only an hf: source"):
        export_source("tabular", tmp_path / "model.onnx", position_ids=True)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_missing_weights_are_not_made_up(tmp_path):
    hf_zoo.build("gpt2").save_pretrained(tmp_path)
    edit_config(tmp_path, n_layer=3)
    with pytest.raises(ExportError, match="would be random"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx")


SIZE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZE | {"vocab_size": 20, "num_key_value_heads": 2}
VISION = SIZE | {"image_size": 8, "patch_size": 4}
AUDIO = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}


@pytest.mark.parametrize(
    ("kind", "settings", "missed"),
    [
        ("LlavaModel", {"vision_config": VISION}, "images .'pixel_values'"),
        ("CLIPModel", {"vision_config": VISION}, "images .'pixel_values'"),
        ("Qwen2AudioForConditionalGeneration", {"audio_config": AUDIO}, "audio .'input_features'"),
    ],
)
def test_a_second_medium_is_not_dropped(tmp_path, kind, settings, missed):
    model_class = getattr(transformers, kind)
    config = model_class.config_class(text_config=dict(TEXT), **copy.deepcopy(settings))
    model_class(config).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match=f"also takes {missed}"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_images_that_need_more_than_their_pixels_are_refused(tmp_path):
    config = transformers.LlavaNextConfig(text_config=dict(TEXT), vision_config=dict(VISION))
    transformers.LlavaNextForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match=r"more than 'pixel_values'.*image_sizes"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx")


def test_a_checkpoints_image_half_is_not_dropped(tmp_path):
    config = transformers.CLIPConfig(text_config=dict(TEXT), vision_config=dict(VISION))
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["CLIPTextModel"])
    with pytest.raises(ExportError, match=r"also takes images .'vision_config'"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx")


def test_a_decoders_cross_attention_is_not_dropped(tmp_path):
    hf_zoo.build("gpt2", add_cross_attention=True).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match="encoder_hidden_states"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx")


def test_a_folder_without_a_model_is_explained(tmp_path):
    with pytest.raises(ExportError, match="save_pretrained"):
        export_source(f"hf:{tmp_path}", tmp_path / "model.onnx")


def test_a_repositorys_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    folder, marker = tmp_path / "custom", tmp_path / "ran"
    hf_zoo.build("gpt2").save_pretrained(folder)
    (folder / "custom.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'custom'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(folder, model_type="custom", architectures=["Model"], auto_map=classes)
    source, target = f"hf:{folder}", tmp_path / "model.onnx"
    with pytest.raises(ExportError, match="--trust-remote-code"):
        export_source(source, target)
    assert not marker.exists()
    exported = export_source(source, target, trust_remote_code=True, exporter="torchscript")
    assert marker.exists()
    assert exported.roles == GROWS
