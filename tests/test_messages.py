from stepwell._messages import did_you_mean, listed, nearest


def test_the_nearest_name_is_offered():
    assert did_you_mean("clipnorm", ["lr", "clip_norm"], "None.") == "Did you mean 'clip_norm'?"
    assert did_you_mean(7, ["lr"], "None.") == "None."
    assert nearest("ADAM", ["Adam", "ADAN"], form=str.lower) == "Adam"
    assert nearest("adan", ["adam"], cutoff=0.9) is None


def test_a_long_list_is_cut_short():
    assert listed(range(3), 3) == "0, 1, 2"
    assert listed(range(5), 2) == "0, 1 and 3 more"
    assert listed("abc", 2, separator="; ", last="; ") == "a; b; and 1 more"
