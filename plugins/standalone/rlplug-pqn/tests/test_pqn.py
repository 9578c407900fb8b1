import rlplug
from rlplug.testing import check_algorithm, check_network


def test_it_conforms():
    check_algorithm("pqn")
    check_network("layer-norm-mlp")


def test_its_recipe_solves_cartpole(tmp_path):
    assert rlplug.run("pqn", out=tmp_path, quiet=True).summary["eval_return_mean"] >= 475
