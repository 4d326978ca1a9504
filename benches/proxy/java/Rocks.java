import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.BloomFilter;
import org.rocksdb.CompactionStyle;
import org.rocksdb.CompressionType;
import org.rocksdb.FlushOptions;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;
import org.rocksdb.RocksDB;
import org.rocksdb.WriteBatch;
import org.rocksdb.WriteOptions;

/**
 * With "DIR FIRST END BATCH", looks those identities up in RocksDB and writes the new ones. Prints the
 * nanoseconds taken and how many were new.
 */
public final class Rocks {
    private Rocks() {}

    public static void main(String[] args) throws Exception {
        RocksDB.loadLibrary();
        long end = Long.parseLong(args[2]);
        int size = Integer.parseInt(args[3]);
        var table = new BlockBasedTableConfig().setFilterPolicy(new BloomFilter(16));
        try (var options = new Options(); var writing = new WriteOptions(); var flush = new FlushOptions()) {
            options.setCreateIfMissing(true)
                    .setTableFormatConfig(table.setBlockCache(new LRUCache(128L << 20)))
                    .setCompressionType(CompressionType.NO_COMPRESSION)
                    .setCompactionStyle(CompactionStyle.UNIVERSAL)
                    .setMemtablePrefixBloomSizeRatio(0.05)
                    .setMemtableWholeKeyFiltering(true);
            try (var db = RocksDB.open(options, args[0])) {
                long written = 0;
                long started = System.nanoTime();
                for (long first = Long.parseLong(args[1]); first < end; first += size) {
                    written += offer(db, writing, first, Math.min(end, first + size));
                }
                System.out.println(System.nanoTime() - started + " " + written);
                db.flush(flush);
            }
        }
    }

    private static int offer(RocksDB db, WriteOptions writing, long first, long end) throws Exception {
        List<byte[]> fingerprints = new ArrayList<>();
        for (long number = first; number < end; number++) {
            var random = new SplittableRandom(number);
            fingerprints.add(ByteBuffer.allocate(12).putLong(random.nextLong()).putInt(random.nextInt()).array());
        }
        List<byte[]> found = db.multiGetAsList(fingerprints);
        byte[] date = ByteBuffer.allocate(4).putInt((int) first).array();
        try (var batch = new WriteBatch()) {
            for (int at = 0; at < found.size(); at++) {
                if (found.get(at) == null) {
                    batch.put(fingerprints.get(at), date);
                }
            }
            db.write(writing, batch);
            return batch.count();
        }
    }
}
