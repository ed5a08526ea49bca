seed: 0
epochs: 20
batch_size: 32
learning_rate: 1e-3
until_first_step: false
