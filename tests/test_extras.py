from detector.extras import NO_TELEMETRY, import_extra


def test_mlflow_itself_finds_its_telemetry_turned_off(monkeypatch):
    for name in NO_TELEMETRY:
        monkeypatch.delenv(name)
    assert import_extra("mlflow.environment_variables", "mlflow", "This test").MLFLOW_DISABLE_TELEMETRY.get()
