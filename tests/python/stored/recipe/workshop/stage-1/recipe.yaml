{
  "first_stage": {
    "first_modifiers": {
      "QuantizationModifier": {
        "scheme": "W8A8",
        "ignore": "lm_head"
      }
    }
  }
}
