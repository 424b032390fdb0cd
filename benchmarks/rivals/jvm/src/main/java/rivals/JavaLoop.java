package rivals;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A hand-written, at-least-once batch loop on kafka-clients and grpc-java. The argument is the number of loops. */
public final class JavaLoop {
    public static void main(String[] arguments) {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        for (int i = Integer.parseInt(arguments[0]); i > 0; i--) new Thread(JavaLoop::loop).start();
    }

    private static void loop() {
        try (var consumer = new KafkaConsumer<>(Work.READING, new ByteArrayDeserializer(), new ByteArrayDeserializer());
             var producer = new KafkaProducer<>(Work.WRITING, new ByteArraySerializer(), new ByteArraySerializer())) {
            Callback delivered = (metadata, error) -> { if (error != null) fail(error); };
            Work work = new Work(reply -> producer.send(reply, delivered));
            consumer.subscribe(List.of(Work.REQUESTS), new ConsumerRebalanceListener() {
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

                /** Without this, a loop that joins late would answer some requests again. */
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                    try {
                        work.drain();
                    } catch (Exception error) {
                        fail(error);
                    }
                    producer.flush();
                    consumer.commitSync();
                }
            });
            for (long committedAt = System.nanoTime(); ; ) {
                var batch = new ArrayList<ConsumerRecord<byte[], byte[]>>(Work.BATCH);
                consumer.poll(Duration.ofMillis(work.busy() ? 1 : 100)).forEach(batch::add);
                if (batch.isEmpty()) work.drain();
                else work.submit(batch);
                if (System.nanoTime() - committedAt > 1e9) {
                    work.drain();
                    producer.flush();
                    consumer.commitAsync();
                    committedAt = System.nanoTime();
                }
            }
        } catch (Exception error) {
            fail(error);
        }
    }

    /** Stops before anything more is committed. */
    private static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
