from pathlib import Path

import pytest
from helpers import REPOSITORY

from fedrobust import FedRobustError
from fedrobust.config.files import load_config, parse_overrides
from fedrobust.config.keys import Config


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.yaml", parse_overrides(assignments))

    return load


def test_the_four_documented_configs():
    baseline = load_config(REPOSITORY / "configs/baseline/patchcore_config.yaml")
    iid, dp, category = (load_config(f"fedavg_{name}_config") for name in ("iid", "dp", "category"))
    assert {config.model.backbone for config in (baseline, iid, dp, category)} == {"wide_resnet50_2"}
    assert (baseline.federated.num_clients, baseline.model.coreset_ratio) == (1, 0.1)
    assert (iid.privacy, iid.federated.num_clients, iid.output.dir) == (None, 5, Path("outputs/federated/iid"))
    assert (dp.privacy.epsilon, dp.privacy.delta, dp.privacy.unit) == (1, 1e-5, "image")
    assert category.federated.client_assignments[4] == ["all"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(load, encoding):
    text = "differential_privacy:\r\n  delta: 1e-5\r\n  epsilon: 5\r\n"
    text += "data:\r\n  root: ~/é\r\n  categories: [010, no]\r\nmodel:\r\n"
    config = load(text.encode(encoding))
    assert load("federated: {partitioning: IID}") == Config()
    assert (config.privacy.delta, config.privacy.epsilon) == (1e-5, 5.0)
    assert (config.data.root, config.data.categories) == (Path.home() / "é", ["010", "no"])


def test_overrides_and_a_written_config_load_again(load):
    import yaml

    config = load(
        "seed: 1", "preprocessing.size=[64, 96]", "data.categories=a", "attack.type=noise", "attack.params.noise_std=2"
    )
    assert (config.preprocessing.size, config.data.categories, config.attack.params) == (
        (64, 96),
        ["a"],
        {"noise_std": 2},
    )
    assert load(yaml.safe_dump(config.model_dump(mode="json"))) == config != Config()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("federated: {num_client: 3}", ["federated", "num_client", "did you mean 'num_clients'", "partitioning"]),
        ("fairness: {max_fp: 1}", ["max_fp", "max_fpr"]),
        ("seed: 1\nseed: 2", ["'seed' is given twice"]),
        ("aggregation: {strategy: median}", ["median", "coordinate_median", "fedavg"]),
        ("aggregation: {strategy: 'nowhere:rule'}", ["nowhere:rule", "ModuleNotFoundError"]),
        ("aggregation: {strategy: krum, params: {keep: 2}}", ["unknown parameter 'keep'"]),
        ("aggregation: {strategy: trimmed_mean, params: {trim_fraction: 0.7}}", ["trim_fraction", "less than 0.5"]),
        ("aggregation: {nearest_neighbor_mixing: true}", ["aligned rows"]),
        ("attack: {type: planting}", ["planting", "plant_defects"]),
        ("federated: {partitioning: random}", ["federated.partitioning", "'iid'"]),
        ("federated: {num_clients: yes}", ["federated.num_clients", "integer"]),
        ("federated: {num_clients: 1000000}", ["federated.num_clients", "10000"]),
        ("aggregation: {global_bank_size: 1000000000}", ["global_bank_size", "2000000"]),
        ("preprocessing: {size: [99999, 64]}", ["preprocessing.size", "4096"]),
        ("model: {coreset_percentage: 10}", ["coreset_ratio", "less than or equal to 1"]),
        ("differential_privacy: {epsilon: nan}", ["differential_privacy.epsilon"]),
        ("differential_privacy: {lifetime_epsilon: 3}", ["ledger_dir"]),
        ("seed: !!python/object/apply:os.getcwd []", ["not valid YAML"]),
        ("model:\n\tbackbone: x", ["not valid YAML", "line 2"]),
        ("- a", ["keys and values"]),
        ("", ["empty"]),
    ],
)
def test_a_bad_config_names_the_file_the_key_and_the_cause(load, text, words):
    with pytest.raises(FedRobustError) as error:
        load(text)
    assert all(word in str(error.value) for word in ["c.yaml", *words]), error.value
