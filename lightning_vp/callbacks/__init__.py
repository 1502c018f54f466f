"""The callbacks, which hold settings only, and the per-fit objects that do their work in one fixed order."""
