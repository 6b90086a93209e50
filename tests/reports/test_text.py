from implicit_norms.reports.text import as_csv, text_table


def test_cells_are_aligned_and_never_reformatted():
    assert text_table([("1e-05", "x"), ("007", "0.50")]) == "1e-05  x\n007    0.50"
    assert text_table([("0.10",)], ["a"], rule=True) == "a\n----\n0.10"


def test_a_formula_is_made_inert_but_a_negative_number_is_not():
    assert as_csv([("=1+1", "-2.5", -1, " @a")]) == "'=1+1,-2.5,-1,' @a\n"
