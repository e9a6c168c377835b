import pytest

from bvblend import TrainConfig, UserError


def test_flags_override_the_file_which_overrides_the_defaults(tmp_path):
    (tmp_path / "a.toml").write_text(
        'model = "m"\nsteps = 5\ngroup-size = 3\n[chat_template_args]\nenable_thinking = false'
    )
    config = TrainConfig.load(tmp_path / "a.toml", out="o", steps=7)
    assert (config.steps, config.group_size, config.prompts_per_step) == (7, 3, 16)
    assert config.chat_template_args == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groupsize": 4}, "Did you mean 'group_size'"),
        ({"steps": 0}, "steps cannot be 0"),
        ({"lr": float("nan")}, "lr cannot be nan"),
        ({"max_advantage": float("nan")}, "max_advantage cannot be nan"),
        ({"group_size": 5000}, "4096"),
        ({"clusters": 10**6}, "65536"),
        ({"chat_template_args": "enable_thinking"}, "chat_template_args cannot be"),
        ({"minibatches": 17}, "cannot fill 17"),
        ({"reward": ["math"], "reward_weights": [1, 2]}, "2 reward_weights for 1"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(model="m", out="o", **settings)
