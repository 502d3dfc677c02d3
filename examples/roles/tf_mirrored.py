"""TensorFlow's MultiWorkerMirroredStrategy, which finds its peers in TF_CONFIG.

roving run --replicas 2 -- python tf_mirrored.py
"""

import tensorflow as tf

import roving

STEPS, BATCH = 50, 32
TRUTH = [[2.0], [-3.0], [0.5]]


def main():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = tf.Variable(tf.zeros([3, 1]), aggregation=tf.VariableAggregation.MEAN)

    def learn():
        x = tf.random.normal([BATCH, 3])  # Each replica draws a batch of its own.
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ weights - x @ TRUTH) ** 2)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))  # By the mean over replicas.
        return loss

    @tf.function
    def train_step():
        return strategy.reduce("mean", strategy.run(learn), axis=None)

    for step in range(1, STEPS + 1):
        loss = train_step()
        if strategy.extended.should_save_summary:  # True in the chief alone.
            roving.log(step=step, loss=float(loss), replicas=strategy.num_replicas_in_sync)
    print("Weights:", *(f"{weight:.2f}" for weight in weights.numpy().flat))


if __name__ == "__main__":
    main()
