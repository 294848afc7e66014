"""Requests to change a short text in a few places."""

_SPELLING = "Fix the spelling. Reply with the whole corrected text.\n\n"
TEXTS = [
    _SPELLING + "The harbour office opens at seven on weekdays. Skippers must report there arrival "
    "within an hour, and pay the berth fee before they leave. Fuel is sold at the north pier until "
    "dusk. Visitors may use the showers and the laundry behind the ofice, and can borrow a bicycle "
    "for the ride into town.",
    _SPELLING
    + "The library lends up to twelve books for three weeks. A loan can be renewed twice, "
    "unless another reader has reserved the book. Magazines and maps must stay in the reading "
    "room. Childern under ten need an adult with them, and lost cards are replaced at the front "
    "desk for a smal fee.",
    "Replace Tuesday with Friday. Reply with the whole text.\n\nDear tenants, the water will be "
    "turned off on Tuesday from nine until noon, while a plumber replaces the main valve. Please "
    "fill a kettle beforehand, and do not start a washing machine. If the work takes longer, we "
    "will put a notice in the hall on Tuesday afternoon.",
    _SPELLING + "Rinse the lentils and simmer them in salted water for twenty minutes. Meanwhile, "
    "fry an onion in butter untill it is golden, and add cumin and garlic. Stir the lentils into "
    "the pan with a ladle of their water. Finish with lemon juice, and serve with rice or warm "
    "bred.",
    _SPELLING + "The trail begins behind the chapel and climbs through a beech wood. After an hour "
    "it reaches a meadow, where a spring offers the last water of the day. The ridge is narow and "
    "should be avoided in fog. Walkers can sleep at the hut, but they must book a bed in advanse.",
    "Replace Martin with Helen. Reply with the whole text.\n\nThe committee met on the third of "
    "May. Martin reported that the roof repairs had cost less than planned. The members agreed to "
    "spend the rest on new chairs for the hall. Martin will ask three shops for prices, and the "
    "next meeting will choose among them.",
    _SPELLING + "Your parcel left our warehouse this morning and should arive within three working "
    "days. The driver will ring once, and leave it with a neighbour if nobody answers. You may "
    "return any item within a month, as long as it is unused and you still have the reciept.",
    _SPELLING + "Before the first use, charge the lamp for six hours. A short press turns it on, "
    "and a long press changes the brightnes. The light flashes red when the battery is low. Clean "
    "the glass with a dry cloth, and never leave the lamp outside in freezing wether.",
    "Replace Lisbon with Porto. Reply with the whole text.\n\nThe conference takes place in Lisbon "
    "in the second week of October. Talks last twenty minutes, with five more for questions. "
    "Speakers should send their slides a day ahead. The dinner is on the last evening, and a bus "
    "will take guests back to Lisbon airport.",
    _SPELLING + "Members may swim from six in the morning until ten at night. The two left lanes "
    "are kept for fast swimers. Everyone must shower first and wear a cap. Lockers take a coin, "
    "which is returned afterwards. The pool closes for cleaning on the first Sunday of evry month.",
    _SPELLING + "Plant the bulbs in autumn, twice as deep as they are tall. They prefer a sunny "
    "place and soil that drains well. Water them once, and then leave them alone untill spring. "
    "After they flower, let the leaves turn yellow, becuase they feed the bulb for the next year.",
    "Replace thirty with sixty. Reply with the whole text.\n\nEither party may end this agreement "
    "with thirty days of written notice. Invoices are sent at the end of each month, and are due "
    "within thirty days. The supplier keeps all customer records confidential, and deletes them "
    "when the agreement ends.",
    _SPELLING + "The night shift found a leak under the second boiler and closed its valve. "
    "Pressure in the other lines stayed normal. A mechanic has orderd a new seal, which should "
    "come tomorrow. Until then, please check the floor every two hours and write the result in the "
    "logbok.",
    _SPELLING + "Our choir rehearses in the old school every Wednesday evening. New singers are "
    "welcome, and nobody has to read music. We give two concerts a year, one in summer and one "
    "before Christmas. The fee covers the rent and the pianist, and studants pay only half of it.",
    _SPELLING
    + "The ferry sails every half hour from the east quay. Cars must be in line ten minutes "
    "erlier, and cyclists board last. Dogs may travel on the open deck if they are kept on a "
    "lead. In strong wind the captain can cancel a crossing, and tickets are then refunded in "
    "ful.",
    "Replace Monday with Thursday. Reply with the whole text.\n\n"
    "Rubbish is collected on Monday mornings. Put the grey bin out by seven, with its lid "
    "closed and its handles towards the road. Glass and paper go in the green box. If a Monday "
    "is a public holiday, the lorry comes one day later.",
    _SPELLING
    + "Thank you for applying to our firm. We have read your letter with intrest, and would like "
    "to meet you next week. The interview takes about an hour, and includes a short tour of the"
    " workshop. Please bring your certificates, and let us know if you need a parking spaec.",
    _SPELLING
    + "To change a tyre, park on level ground and pull the handbrake. Loosen the nuts before you "
    "raise the car with the jack. Fit the spare wheel, tighten the nuts by hand, and lower the "
    "car slowely. Then drive to a garage and have the presure checked.",
    "Replace Anna with Sofia. Reply with the whole text.\n\n"
    "Anna joined the team in spring and has led the move to the new warehouse. She speaks three"
    " languages and knows most of our suppliers. From next month, Anna will also approve all "
    "orders over a thousand euros. Her desk is on the second floor.",
    _SPELLING
    + "The exhibition shows sixty paintings from private colections. Most of them have never been"
    " seen in public. Guided tours start at eleven and at three, and last about fifty minutes. "
    "You may take photographs without a flash, but large bags must be left in the clockroom.",
    _SPELLING
    + "Take one tablet in the morning with a glass of water. Do not chew it, and wait half an "
    "hour before you eat. If you forget a dose, skip it and carry on as usuall the next day. "
    "Keep the box in a cool place, where children cannot reech it.",
    "Replace blue with green. Reply with the whole text.\n\n"
    "The blue line runs from the airport to the university, and stops at the central station. "
    "Trains come every six minutes during the day. On Sundays the blue line ends at the "
    "stadium, where passengers can change to a bus with the same ticket.",
    _SPELLING
    + "Our servers will be down for maintenence on Saturday night. During that time you cannot "
    "sign in or send messages. No data will be lost, and scheduled reports will run afterwards."
    " We apologise for the trouble, and will post an update as soon as the work is finnished.",
    _SPELLING
    + "The flat has two bedrooms, a small kitchen and a balcony that faces south. It was painted "
    "last year, and the windows are new. The rent includes heating but not electrisity. A "
    "school and several shops are nearby, and the tram stops right outside the biulding.",
    "Replace March with April. Reply with the whole text.\n\n"
    "The tax return is due at the end of March. You can send it online or by post, together "
    "with your statements of income. Anyone who needs more time must ask for it in writing "
    "before the middle of March. Late returns are charged a small fee.",
    _SPELLING
    + "Knead the dough for ten minutes, then cover it and let it rise in a warm corner. When it "
    "has doubled, shape it into a loaf and dust it with flower. Bake it for forty minutes in a "
    "hot oven. Let it cool on a rack befor you cut the first slice.",
    _SPELLING
    + "The match was stopped after an hour because of lightening. Both teams waited in their "
    "changing rooms while the storm passed. When play resumed, the visitors scored twice in "
    "five minutes. The home side never recoverd, and has now lost three games in a row.",
    "Replace cotton with linen. Reply with the whole text.\n\n"
    "This shirt is made of pure cotton and has buttons of real shell. Wash it at thirty degrees"
    " with similar colours, and hang it up to dry. Like all cotton, it may shrink a little at "
    "first. Iron it while it is still slightly damp.",
    _SPELLING
    + "Pupils should arrive at the gate by a quarter past eight. Each child needs a packed lunch,"
    " a raincoat and sturdy shoos. The coach will take us to the farm, where we will watch the "
    "sheep being shorn. We expect to be back at school at about four in the afternon.",
    _SPELLING
    + "In case of fire, leave the building by the nearest stairs and do not use the lift. Close "
    "the doors behind you, but do not lock them. Gather in the car park, where a warden will "
    "count everone. Nobody may go back inside untill the fire brigade allows it.",
    "Replace Denver with Austin. Reply with the whole text.\n\n"
    "Our new office in Denver opens in the autumn. It will house the support team and a small "
    "group of engineers. Staff who move to Denver get help with finding a home. Everyone else "
    "can keep working where they are now.",
    _SPELLING
    + "Sales rose by a tenth in the last quater, mostly because of the new range of garden tools."
    " Costs stayed level, although freight became more expensive. The board has decided to hire"
    " twelve more people, and to open a second shop before the end of the yaer.",
    _SPELLING
    + "The campsite lies between the river and a pine forest. Tents may be pitched anywere on the"
    " lower field. Fires are allowed only in the stone rings, and must be put out by midnight. "
    "Fresh rolls can be ordered at the kiosk, and are deliverd each morning.",
    "Replace silver with gold. Reply with the whole text.\n\n"
    "Members with a silver card may check in at the short queue and take one extra bag. They "
    "also earn double points on every trip. The silver card is valid for two years, and is "
    "renewed if you fly at least ten times.",
    _SPELLING
    + "A new kitten needs a quiet room for its first few days. Give it food, water and a box to "
    "hide in, and let it come to you when it is redy. Keep the windows shut. After a week it "
    "can explore the rest of the house, and should visit the vet for its vacinations.",
    _SPELLING
    + "The road over the pass is closed from November to May. Drivers can take the tunnel insted,"
    " which costs eight euros each way. Snow chains must be carried in winter. The latest "
    "conditions are shown on the signs in the valley, and are updated evry hour.",
]
