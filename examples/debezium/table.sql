-- The table, with 1,000 rows for Debezium's snapshot.
CREATE TABLE items (id integer PRIMARY KEY, state text NOT NULL DEFAULT 'new');
CREATE PUBLICATION items FOR TABLE items;
INSERT INTO items SELECT generate_series(1, 1000);
