"""Jobs on a whole `LanguageModel`: evaluating it, and quantizing it with calibration."""
