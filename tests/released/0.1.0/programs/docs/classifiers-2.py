from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from espflock import api

fitted = make_pipeline(StandardScaler(), MLPClassifier((32,))).fit(X, y)
result = api.import_classifier(fitted, "model.safetensors", rows=X)
print(result["integer_agreement"])  # the share of rows on which a board answers as the float model does
