def test_group_dro_helps_the_rare_group_in_any_unit(run, tmp_path):
    """Infants are few, and their rings fall with size where the others' rise."""
    rows = []
    for sex, count, slope in (("F", 200, 5), ("I", 40, -5), ("M", 200, 5)):
        for n in range(count):
            size = n % 5 - 2
            rows.append(",".join(map(str, [sex, *[size] * 7, 12 + slope * size])))
    (tmp_path / "abalone.data").write_text("\n".join(rows))
    erm, dro = run("regression", tmp_path, "--seeds", 0, "--steps", 150).values()
    assert dro["Worst MSE, in rings"] < erm["Worst MSE, in rings"] / 2
    for figure in ("Worst MSE", "Largest weight"):
        assert dro[f"{figure}, in rings"] == dro[f"{figure}, in hundreds of rings"]
