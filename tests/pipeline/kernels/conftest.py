from tests.pipeline.kernels import catalogue, decoding

catalogue.CASES += decoding.DECODING
