"""TensorFlow's ParameterServerStrategy: the chief hands out steps, workers compute them, and the
parameter server holds the weights.

    roving run -f parameter_server.yaml
"""

import tensorflow as tf

import roving

EPOCHS, STEPS, BATCH = 5, 20, 32
TRUTH = [[2.0], [-3.0], [0.5]]


def serve(cluster):
    """This never returns: Roving stops the other roles when the chief has finished."""
    role, index = cluster.task_type, cluster.task_id
    tf.distribute.Server(cluster.cluster_spec(), role, index, protocol="grpc").join()


def coordinate(cluster):
    strategy = tf.distribute.ParameterServerStrategy(cluster)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights = tf.Variable(tf.zeros([3, 1]))

    def learn():
        x = tf.random.normal([BATCH, 3])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ weights - x @ TRUTH) ** 2)
        weights.assign_sub(0.05 * tape.gradient(loss, weights))
        return loss

    @tf.function
    def train_step():
        return strategy.run(learn)

    for epoch in range(1, EPOCHS + 1):
        losses = coordinator.fetch([coordinator.schedule(train_step) for _ in range(STEPS)])
        roving.log(epoch=epoch, loss=float(sum(losses)) / STEPS)
    print(f"Weights on {weights.device}:", *(f"{weight:.2f}" for weight in weights.numpy().flat))


if __name__ == "__main__":
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if cluster.task_type == "chief":
        coordinate(cluster)
    else:
        serve(cluster)
