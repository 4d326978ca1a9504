-- 3,000 changes: COPY, inserts, updates, deletes, and inserts of deleted rows.
\copy items (id) FROM PROGRAM 'seq 1001 2000'
INSERT INTO items SELECT generate_series(2001, 2500);
UPDATE items SET state = 'packed' WHERE id % 5 = 0;
DELETE FROM items WHERE id % 25 IN (0, 1);

-- A replay that is cut short here has deleted rows and not yet inserted them again.
UPDATE items SET state = 'halfway' WHERE id = 2;

UPDATE items SET state = 'shipped' WHERE id % 5 = 0;
INSERT INTO items SELECT id, 'returned' FROM generate_series(25, 2500, 25) AS id;
INSERT INTO items SELECT generate_series(2501, 2799);
